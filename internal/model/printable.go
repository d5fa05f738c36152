package model

import (
	"fmt"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
)

// Printable escapes the characters that could move a terminal's cursor, end a line or reorder it.
// Job names need that, since they come from whoever may submit a job. It spells the escapes as Go
// does, and replaces bytes that are not UTF-8.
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

// PrintableJSON escapes those characters in a JSON document, which keeps its value. encoding/json
// escapes the controls below the space, but leaves others, such as U+009B, which acts like ESC [.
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
