package config

import "strings"

// Nearest returns the one of known that word is probably meant to be, or "".
func Nearest(word string, known []string) (nearest string) {
	if len(word) > longestTypo {
		return ""
	}
	word = plainSpelling(word)
	fewestEdits := mostEdits + 1
	for _, candidate := range known {
		edits := editDistance(word, strings.ToLower(candidate))
		if edits < fewestEdits {
			nearest = candidate
			fewestEdits = edits
		}
	}
	return nearest
}

// A word counts as a typo only within these limits.
const (
	longestTypo = 32
	mostEdits   = 2
)

// plainSpelling returns the word in lower case, and without separators.
func plainSpelling(word string) string {
	return strings.ToLower(strings.NewReplacer("_", "", "-", "", " ", "").Replace(word))
}

// editDistance counts the letters that must be inserted, deleted or replaced to turn a into b.
func editDistance(a, b string) int {
	// row[j] is the distance between the part of a that has been read and b[:j].
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0]++
		for j := range len(b) {
			replaced := diagonal
			if a[i] != b[j] {
				replaced++
			}
			diagonal = row[j+1]
			row[j+1] = min(replaced, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
