package policy

import (
	"maps"
	"net/netip"
	"slices"
	"testing"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

func realmOf(file string, networks ...string) StoredRealm {
	d := StoredRealm{File: file}
	for _, name := range networks {
		d.Networks = append(d.Networks, Network{Name: name})
	}
	return d
}

// The process may be killed after any write.
func TestAMovingNetworkIsAlwaysUnderSomePolicy(t *testing.T) {
	before := Part{Realms: []StoredRealm{realmOf("a", "n1"), realmOf("b", "n2")}}
	for _, after := range []Part{
		{Realms: []StoredRealm{realmOf("a", "n2"), realmOf("b", "n1")}},
		{Realms: []StoredRealm{realmOf("a"), realmOf("b", "n2", "n1")}},
		{Realms: []StoredRealm{realmOf("a", "n3"), realmOf("b", "n2"), realmOf("c", "n1")}},
	} {
		onDisk := map[string]StoredRealm{"a": before.Realms[0], "b": before.Realms[1]}
		for i, d := range slices.Concat(joinsBetween(before, after), after.Realms) {
			onDisk[d.File] = d
			now := Part{Realms: slices.Collect(maps.Values(onDisk))}
			if now.RealmOf("n1") == nil || now.RealmOf("n2") == nil {
				t.Errorf("to %v: write %d leaves %v", after.Realms, i, onDisk)
			}
		}
		for _, d := range after.Realms {
			if len(onDisk[d.File].Networks) != len(d.Networks) || len(d.networksNotIn(onDisk[d.File])) > 0 {
				t.Errorf("to %v: the writes end in %v", after.Realms, onDisk)
			}
		}
	}
}

func TestAChoiceSettlesAnInterruptedMove(t *testing.T) {
	both := desired.Snapshot{}.WithPart(Part{Realms: []StoredRealm{realmOf("a", "n"), realmOf("b", "n")}})
	for _, file := range []string{"a", "b"} {
		after := PartOf(fileChoice{Network: "n", File: file}.Apply(both, nil))
		if !slices.Equal(after.networks(), []string{"n"}) || after.fileOf("n") != file {
			t.Errorf("choosing %s gives %v", file, after.Realms)
		}
	}
}

// A transaction drops the tasks of a write that fails, and then writes again.
func TestTheReviewOutlastsAFailedWrite(t *testing.T) {
	realms := []spec.Realm{{Subnets: []netip.Prefix{netip.MustParsePrefix("10.1.0.0/24")}}}
	r := newReview(desired.Snapshot{}, realms, model.Failure{}, false)
	if tasks := r.add(nil, tables.Findings{}); tasks != nil {
		t.Error("tables that are in order lead to a review")
	}
	// The last write may find nothing to do, if the kernel took one that seemed to fail.
	for i, found := range []tables.Findings{{Outdated: true}, {Outdated: true}, {}} {
		if tasks := r.add(nil, found); len(tasks) != 1 {
			t.Errorf("write %d leads to %d tasks", i, len(tasks))
		}
	}
}
