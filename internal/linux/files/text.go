package files

import (
	"bytes"
	"os"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// This file reads files that people write, as editors save them.

// ReadText returns the decoded content of a file.
func ReadText(path string) ([]byte, error) {
	data, err := os.ReadFile(path)
	return DecodeText(data), err
}

// DecodeText drops byte order marks from the start of data, and converts it to UTF-8
// if the mark is UTF-16's. Anything else stays as it is, valid or not.
func DecodeText(data []byte) []byte {
	text, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), data) // damaged UTF-16 becomes U+FFFD
	return bytes.TrimLeft(text, "\ufeff")
}
