package resolvconf_test

import (
	"strings"
	"testing"

	"nomad-bridge-cni/internal/linux/resolvconf"
)

func TestSearchList(t *testing.T) {
	for text, want := range map[string]string{
		"":                                       "",
		"search .\n":                             "",
		"# search a.example\n":                   "",
		"search\ta.example  b.example\r\n":       "a.example b.example",
		"search a.example\nsearch b.example":     "b.example",
		"search a.example\ndomain b.example c":   "b.example",
		"domain a.example\nsearch b.example ; c": "b.example",
	} {
		if got := strings.Join(resolvconf.SearchList(text), " "); got != want {
			t.Errorf("%q: got %q, want %q", text, got, want)
		}
	}
}
