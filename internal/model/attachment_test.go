package model_test

import (
	"strings"
	"testing"

	"nomad-bridge-cni/internal/model"
)

func TestKeysAreFileNamesThatSplitAgain(t *testing.T) {
	for _, ifName := range []string{"eth0", "a@b", "../x", "a b", "a+b", "%41+", "é\n"} {
		key := model.KeyOf("c1", ifName)
		if id, got := key.Split(); id != "c1" || got != ifName || strings.ContainsAny(string(key), "/ \n") {
			t.Errorf("%q: key %q splits into %q, %q", ifName, key, id, got)
		}
	}
}

// Records outlive an upgrade, so the spelling of their names is fixed.
func TestKeysKeepTheirSpelling(t *testing.T) {
	for ifName, want := range map[string]model.Key{"eth0": "web@eth0", "net.1_a-b": "web@net.1_a-b", "a@b": "web@a%40b"} {
		if got := (&model.Attachment{ContainerID: "web", IfName: ifName}).Key(); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
