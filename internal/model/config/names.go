package config

import (
	"crypto/sha256"
	"encoding/hex"
)

// IsLinkName reports whether a link's name can be written into a rule as it is.
func IsLinkName(s string) bool {
	const longest = 15
	return isName(s, longest)
}

// ReadLinkName reads a key whose value is the name of an interface.
func ReadLinkName(r Reader, key, fallback string) string {
	name := Read(r, key, "")
	if name == "" {
		return fallback
	}
	if !IsLinkName(name) {
		r.Failf(key, "%.60q is not an interface name", name).Fixf("use up to 15 letters, digits, dots, dashes and underscores")
	}
	return name
}

// isName reports whether s follows the CNI specification's rule for names and IDs: a letter or
// digit, and then those, dots, dashes and underscores. Such text needs no quoting in a path, a rule
// or a command.
func isName(s string, longest int) bool {
	if s == "" || len(s) > longest || !isAlphanumeric(s[0]) {
		return false
	}
	for _, c := range []byte(s) {
		isPunctuation := c == '_' || c == '.' || c == '-'
		if !isAlphanumeric(c) && !isPunctuation {
			return false
		}
	}
	return true
}

func isAlphanumeric(c byte) bool {
	isLetter := ('a' <= c && c <= 'z') || ('A' <= c && c <= 'Z')
	isDigit := '0' <= c && c <= '9'
	return isLetter || isDigit
}

// SafeID returns id, or a stable stand-in if stock plugins would refuse it or
// overflow a rule's comment with it.
func SafeID(id string) string {
	const longest = 128
	if isName(id, longest) {
		return id
	}
	sum := sha256.Sum256([]byte(id))
	return "id-" + hex.EncodeToString(sum[:16])
}
