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

func TestLineIsTheEntrysJSON(t *testing.T) {
	addr, now := netip.MustParseAddr("fd00::2"), time.Now().UTC()
	full := Entry{
		version, now, "ADD", "portmap", ByCall,
		Holder{"apps", "c1", "eth0", model.Job{Namespace: "n", ID: "a\"\\\x1b\nü", Group: "g", Alloc: "c1"}, []netip.Addr{addr, addr.Next()},
			[]portmap.Mapping{{Protocol: portmap.UDP, HostIP: addr, HostPort: 53, ContainerPort: 5353}, {Protocol: portmap.TCP, HostPort: 1, ContainerPort: 2}}},
		Removed, now, 0.0125, map[model.DriftKind]int{model.Missing: 2}, "detail", 104, "error", "boot",
	}
	for _, e := range []Entry{full, {Version: version, Time: now, Event: Repair, By: ByAgent, Boot: "boot"}} {
		if got, want := string(e.line()), string(config.Marshal(e)); got != want {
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
