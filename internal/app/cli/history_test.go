package cli

import (
	"testing"
	"time"
)

func TestParseMoment(t *testing.T) {
	now := time.Date(2026, 3, 2, 9, 0, 0, 0, time.FixedZone("", 3600))
	for text, want := range map[string]string{
		"2026-03-01T02:30:00Z":      "2026-03-01T02:30:00Z",
		"2026-03-01T02:30:00+02:00": "2026-03-01T00:30:00Z",
		"2026-03-01 02:30":          "2026-03-01T01:30:00Z",
		" 2026-03-01 ":              "2026-02-28T23:00:00Z",
		"2:30":                      "2026-03-02T01:30:00Z",
		"23:15:07":                  "2026-03-01T22:15:07Z",
		"12h":                       "2026-03-01T20:00:00Z",
		"01/03/2026":                "0001-01-01T00:00:00Z",
		"":                          "0001-01-01T00:00:00Z",
	} {
		if got := parseMoment(text, now).UTC().Format(time.RFC3339); got != want {
			t.Errorf("%q: got %s, want %s", text, got, want)
		}
	}
}
