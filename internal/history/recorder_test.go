package history

import (
	"log/slog"
	"net/netip"
	"testing"

	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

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
