package model

import (
	"encoding/json"
	"strings"
	"testing"
	"unicode"
)

func TestNothingUnprintablePasses(t *testing.T) {
	const name = "büro\x1b[2J\n\x7f\u009b\u202e\U000e0001"
	if got, want := Printable(name+"\xff"), `büro\x1b[2J\n\x7f\u009b\u202e\U000e0001`+"\ufffd"; got != want {
		t.Errorf("Text gives %q, want %q", got, want)
	}
	document, _ := json.Marshal(name)
	document = PrintableJSON(document)
	var back string
	if err := json.Unmarshal(document, &back); err != nil || back != name {
		t.Errorf("%s decodes to %q, %v", document, back, err)
	}
	if strings.ContainsFunc(string(document), func(r rune) bool { return !unicode.IsPrint(r) }) {
		t.Errorf("%q is not printable", document)
	}
}
