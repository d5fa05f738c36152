package config

import "strings"

// StrictChild returns the reader of an object that may have no other keys than these.
func (r Reader) StrictChild(key string, known ...string) Reader {
	child := r.readChild(key)
	child.CheckKnown(known...)
	return child
}

// CheckKnown refuses a key that is not among the known ones, or that is given twice in different case.
func (r Reader) CheckKnown(known ...string) {
	seen := map[string]string{}
	for _, key := range r.sortedKeys() {
		lower := strings.ToLower(key)
		field := shortened(key)
		isKnown := among(known, key)
		switch {
		case seen[lower] != "":
			r.Failf(field, "also given as %q", seen[lower]).Fixf("keep one")
		case isKnown:
		case lower == "token" || lower == "secretid":
			topKey, _, _ := strings.Cut(r.path, ".")
			r.Failf(field, "a conflist is no place for a secret").Fixf("put the token in a file, and name that in %s.nomad.tokenFile", topKey)
		case Nearest(key, known) != "":
			r.Failf(field, "unknown key").Fixf("did you mean %q?", Nearest(key, known))
		default:
			r.Failf(field, "unknown key").Fixf("use one of %s", strings.Join(known, ", "))
		}
		seen[lower] = key
	}
}
