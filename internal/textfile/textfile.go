// Package textfile reads files that people write, as editors save them.
package textfile

import (
	"bytes"
	"os"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Read returns the decoded content of a file.
func Read(path string) ([]byte, error) {
	data, err := os.ReadFile(path)
	return Decode(data), err
}

// Decode drops byte order marks from the start of data, and converts it to UTF-8
// if the mark is UTF-16's. Anything else stays as it is, valid or not.
func Decode(data []byte) []byte {
	text, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), data) // damaged UTF-16 becomes U+FFFD
	return bytes.TrimLeft(text, "\ufeff")
}
