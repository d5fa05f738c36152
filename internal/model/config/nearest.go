package config

import "strings"

// Nearest returns the one of known that word is probably meant to be, or "".
func Nearest(word string, known []string) string {
	const longest = 32
	if len(word) > longest {
		return ""
	}
	word = strings.ToLower(strings.NewReplacer("_", "", "-", "", " ", "").Replace(word))
	best, least := "", 3
	for _, candidate := range known {
		if d := distance(word, strings.ToLower(candidate)); d < least {
			best, least = candidate, d
		}
	}
	return best
}
