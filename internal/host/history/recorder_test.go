package history

import (
	"log/slog"
	"net/netip"
	"testing"
	"time"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/portmap"
)

// The order of the keys counts too, since the archive finds a line's job without decoding it.
func TestLineHasTheReleasedFormat(t *testing.T) {
	addr, now := netip.MustParseAddr("fd00::2"), time.Date(2026, 1, 2, 3, 4, 5, 6000, time.UTC)
	full := Entry{
		version, now, "ADD", "portmap", ByCall,
		Holder{"apps", "c1", "eth0", model.Job{Namespace: "n", ID: "a\"\\\x1b\nü\u009b", Group: "g", Alloc: "c1"}, []netip.Addr{addr, addr.Next()},
			[]portmap.Mapping{{Protocol: portmap.UDP, HostIP: addr, HostPort: 53, ContainerPort: 5353}, {Protocol: portmap.TCP, HostPort: 1, ContainerPort: 2}}},
		Removed, now, 0.0125, map[model.DriftKind]int{model.Missing: 2}, "detail", 104, "error", "boot",
	}
	const fullLine = `{"version":1,"time":"2026-01-02T03:04:05.000006Z","event":"ADD","step":"portmap","by":"call",` +
		`"network":"apps","containerID":"c1","ifName":"eth0","job":{"namespace":"n","id":"a\"\\\u001b\nü\u009b","group":"g","alloc":"c1"},` +
		`"addresses":["fd00::2","fd00::3"],"ports":[{"protocol":"udp","hostIP":"fd00::2","hostPort":53,"containerPort":5353},` +
		`{"protocol":"tcp","hostPort":1,"containerPort":2}],"state":"removed","since":"2026-01-02T03:04:05.000006Z","seconds":0.0125,` +
		`"changes":{"missing":2},"detail":"detail","code":104,"error":"error","boot":"boot"}`
	bare := Entry{Version: version, Time: now, Event: Repair, By: ByAgent, Boot: "boot"}
	const bareLine = `{"version":1,"time":"2026-01-02T03:04:05.000006Z","event":"repair","by":"agent","boot":"boot"}`
	for want, e := range map[string]Entry{fullLine: full, bareLine: bare} {
		if got := string(e.line()); got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
}

// BenchmarkCall is all that history adds to a call. Only with -benchtime 1x does it include
// what a process pays once.
func BenchmarkCall(b *testing.B) {
	r := &Recorder{Dir: Dir(b.TempDir()), Log: slog.Default()}
	rec := &model.Attachment{
		ContainerID: "5f2e0c1a-0000-4000-8000-000000000001", IfName: "eth0", Phase: model.Attached, Job: model.Job{Namespace: "prod", ID: "shop"},
		Interfaces: []model.Interface{{Addrs: []netip.Prefix{netip.MustParsePrefix("172.26.80.2/20")}}},
		Ports:      model.Ports{Mappings: []portmap.Mapping{{Protocol: portmap.TCP, HostPort: 8080, ContainerPort: 80}}},
	}
	// A call has encoded a record by then, and the file exists.
	config.Marshal(rec)
	if err := r.Dir.appendLine(nil); err != nil {
		b.Fatal(err)
	}
	for b.Loop() {
		end := r.Begin(Call{Call: config.Call{Command: config.Add, ContainerID: rec.ContainerID, IfName: rec.IfName}})
		r.Saw(rec)
		end(nil)
	}
}
