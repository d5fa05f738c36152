package bench

import (
	"encoding/json"
	"flag"
	"fmt"
	"testing"
	"time"

	"nomad-bridge-cni/test/lab"
)

// TestProbeTime measures `doctor --probe` on a dual-stack network whose containers each
// map a port: while all answer, and while the bridge drops everything.
//
//	LAB_STREAM=1 go test ./test/bench -v -run TestProbeTime -bench-run
//
// It honours the first number of -bench-containers. Without -bench-run it is a test of
// the harness.
func TestProbeTime(t *testing.T) {
	p, err := planFromFlags(flag.CommandLine)
	if err != nil {
		t.Fatal(err)
	}
	for _, firewall := range []lab.Firewall{lab.IPTablesNFT, lab.NFTables} {
		// The outer subtest waits for the parallel one inside it.
		t.Run(string(firewall), func(t *testing.T) {
			t.Run("host", func(t *testing.T) {
				if lab.Isolate(t) {
					measureProbe(lab.NewHost(t, firewall), p)
				}
			})
		})
	}
}

func measureProbe(h *lab.Host, p plan) {
	h.Connect()
	n := h.Network("apps", `"builtin": true, "subnets": ["`+subnet+`", "fd00:80::/64"]`)
	for i := range p.containers[0] {
		n.Add(h.Container(fmt.Sprint("c", i), firstPort+i))
	}
	// Each container has five paths in each family, of which that by ::1 is closed.
	paths := 9 * p.containers[0]
	measure := func(want string) {
		var seconds, busy []float64
		for range min(p.rounds, p.samples) {
			cmd := h.Command(lab.Binary(), "doctor", "--probe", "--json", "--config-dir", lab.ConfDir)
			cmd.Env = append(cmd.Environ(), "CNI_PATH="+lab.BinDir()+":"+lab.StockDir())
			start := time.Now()
			out, _ := cmd.Output() // silent paths make it exit 1
			seconds = append(seconds, time.Since(start).Seconds())
			busy = append(busy, (cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()).Seconds())
			var report struct {
				Probes []struct{ Result, Note string }
			}
			h.Must(json.Unmarshal(out, &report))
			results := map[string]int{}
			for _, probe := range report.Probes {
				results[probe.Result]++
			}
			if results[want] != paths {
				h.T.Errorf("got %v, want %d %s", results, paths, want)
			}
		}
		if p.timed {
			fmt.Printf("%s: %d containers, %d paths %s: %.1f s, of which %.1f s on a processor\n", h.Firewall, p.containers[0], paths, want, seconds, busy)
		}
	}
	measure("answered")
	h.Sh(`nft 'table bridge wall { chain in { type filter hook input priority 0; policy drop; }; chain out { type filter hook output priority 0; policy drop; }; }'`)
	measure("silent")
}
