package iptables

import "testing"

func TestEitherCLibrarysWordsForATooLargeMessage(t *testing.T) {
	for output, want := range map[string]bool{
		"sendmsg() failed: Message too long":  true,
		"sendmsg() failed: Message too large": true,
		"chain name too long":                 false,
	} {
		if got := SaysTooLarge(output); got != want {
			t.Errorf("%q: got %t", output, got)
		}
	}
}
