package chain_test

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"nomad-bridge-cni/pkg/chain"
)

// tagged returns the processes that carry the runner's tag.
func tagged(r *chain.Runner) []string {
	processes, _ := filepath.Glob("/proc/[0-9]*")
	return slices.DeleteFunc(processes, func(process string) bool {
		environ, _ := os.ReadFile(process + "/environ")
		return !strings.Contains(string(environ), chain.TagVariable+"="+r.Tag+"\x00")
	})
}

func TestPrestart(t *testing.T) {
	// cat is a compiled plugin whose result is its configuration.
	cat, err := exec.LookPath("cat")
	if err != nil {
		t.Fatal(err)
	}
	r := &chain.Runner{Path: []string{filepath.Dir(cat)}, Version: "1.0.0", Tag: t.TempDir()}
	step := chain.Step{Type: "cat", IfName: "eth0", Config: json.RawMessage(`{"ips": [{"address": "10.1.0.2/24"}]}`)}
	prestart := func(step chain.Step) func() {
		discard := r.Prestart(step)
		eventually(t, "the plugin to start", func() bool { return len(tagged(r)) == 1 })
		return discard
	}
	add := func(waiting int) {
		t.Helper()
		if res, err := r.Add(t.Context(), []chain.Step{step}, nil); err != nil || len(res.IPs) != 1 || len(tagged(r)) != waiting {
			t.Errorf("got %v, %v with %d processes left, want an address and %d", res, err, len(tagged(r)), waiting)
		}
	}

	discard := prestart(step)
	add(0)
	discard()

	discard = prestart(chain.Step{Type: "cat", IfName: "eth1"})
	add(1)
	if discard(); len(tagged(r)) != 0 {
		t.Error("a discarded plugin still runs")
	}

	defer prestart(step)()
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := r.Add(ctx, []chain.Step{step}, nil); !errors.Is(err, context.Canceled) || len(tagged(r)) != 0 {
		t.Errorf("after its context has ended: %v, with %d processes left", err, len(tagged(r)))
	}
}
