package ipam_test

import (
	"errors"
	"net/netip"
	"testing"

	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
)

// A repair looks at the leases after it has let go of the host lock.
func TestLeaseThatADelHasFreedIsNotLost(t *testing.T) {
	store, dir, addr := ledger.Store{Dir: t.TempDir()}, t.TempDir(), netip.MustParsePrefix("10.0.0.2/24")
	ranges := model.Ranges{{Subnet: addr.Masked(), First: addr.Addr(), Last: addr.Addr().Next(), Gateway: addr.Addr().Prev()}}
	rec := &model.Attachment{
		ContainerID: "web", IfName: "eth0", Phase: model.Attached, Result: []byte("{}"),
		Network:    model.Network{Name: "apps", Pools: []model.Pool{{Dir: dir, Ranges: ranges}}},
		Interfaces: []model.Interface{{LinkID: model.LinkID{Name: "eth0"}, LeaseDir: dir, Addrs: []netip.Prefix{addr}}},
	}
	if err := errors.Join(store.Create(), store.Put(rec)); err != nil {
		t.Fatal(err)
	}
	if lost := ipam.Lost(store, rec); len(lost) != 1 {
		t.Errorf("with its record: got %v, want its lease", lost)
	}
	if err := store.Delete(ledger.Ready, rec.Key()); err != nil {
		t.Fatal(err)
	}
	if lost := ipam.Lost(store, rec); len(lost) != 0 {
		t.Errorf("after its DEL: got %v, want none", lost)
	}
}
