package model

import (
	"fmt"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
)

// This file escapes what could move a terminal's cursor, end a line or reorder
// it. Job names come from whoever may submit a job.

// Printable spells such characters as Go does, and replaces bytes that are not UTF-8.
func Printable(text string) string {
	var out strings.Builder
	for _, r := range text {
		if unicode.IsPrint(r) {
			out.WriteRune(r)
		} else {
			out.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		}
	}
	return out.String()
}

// PrintableJSON returns a document with the same value. The encoder has escaped the controls
// below the space, and leaves the others, such as U+009B, which acts like ESC [.
func PrintableJSON(document []byte) []byte {
	out := make([]byte, 0, len(document)+1)
	for _, r := range string(document) {
		if r <= '~' || unicode.IsPrint(r) {
			out = append(out, string(r)...)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			out = fmt.Appendf(out, `\u%04x`, unit)
		}
	}
	return out
}
