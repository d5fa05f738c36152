package ledger_test

import (
	"fmt"
	"testing"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
)

func TestSuccessorsAreKnownWithAndWithoutADigest(t *testing.T) {
	apps, renamed := model.Network{Name: "apps"}, model.Network{Name: "renamed"}
	leaving := &model.Attachment{
		ContainerID: "leaving", Phase: model.Attached, Order: 2, Network: apps,
		Interfaces: holding("10.0.0.2/24", "10.0.0.3/24", "10.0.0.4/24", "fd00::2/64"),
	}
	store, digest := newStore(t), &ledger.Digest{}
	for _, rec := range []*model.Attachment{
		leaving,
		{ContainerID: "before", Phase: model.Dead, Order: 1, Network: renamed, Interfaces: holding("10.0.0.3/24")},
		{ContainerID: "same", Phase: model.Attached, Order: 3, Network: apps, Interfaces: holding("10.0.0.2/24", "fd00::9/64")},
		{ContainerID: "other", Phase: model.Attached, Order: 4, Network: renamed, Interfaces: holding("fd00::2/64")},
	} {
		rec.IfName = "eth0"
		must(t, store.Put(rec))
		digest.Add(rec)
	}
	must(t, store.PutDigest(digest))
	for _, source := range []string{"digest", "records"} {
		successors, err := store.Successors(leaving)
		must(t, err)
		if got, want := fmt.Sprint(successors), "map[10.0.0.2:same@eth0 fd00::2:other@eth0]"; got != want {
			t.Errorf("from the %s: got %s, want %s", source, got, want)
		}
		must(t, store.DeleteDigest())
	}
}
