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

func domainOf(file string, networks ...string) StoredDomain {
	d := StoredDomain{File: file}
	for _, name := range networks {
		d.Networks = append(d.Networks, Network{Name: name})
	}
	return d
}

// The process may be killed after any write.
func TestAMovingNetworkIsAlwaysUnderSomePolicy(t *testing.T) {
	before := Part{Domains: []StoredDomain{domainOf("a", "n1"), domainOf("b", "n2")}}
	for _, after := range []Part{
		{Domains: []StoredDomain{domainOf("a", "n2"), domainOf("b", "n1")}},
		{Domains: []StoredDomain{domainOf("a"), domainOf("b", "n2", "n1")}},
		{Domains: []StoredDomain{domainOf("a", "n3"), domainOf("b", "n2"), domainOf("c", "n1")}},
	} {
		onDisk := map[string]StoredDomain{"a": before.Domains[0], "b": before.Domains[1]}
		for i, d := range slices.Concat(joinsBetween(before, after), after.Domains) {
			onDisk[d.File] = d
			now := Part{Domains: slices.Collect(maps.Values(onDisk))}
			if now.DomainOf("n1") == nil || now.DomainOf("n2") == nil {
				t.Errorf("to %v: write %d leaves %v", after.Domains, i, onDisk)
			}
		}
		for _, d := range after.Domains {
			if len(onDisk[d.File].Networks) != len(d.Networks) || len(d.networksNotIn(onDisk[d.File])) > 0 {
				t.Errorf("to %v: the writes end in %v", after.Domains, onDisk)
			}
		}
	}
}

func TestAChoiceSettlesAnInterruptedMove(t *testing.T) {
	both := desired.Snapshot{}.WithPart(Part{Domains: []StoredDomain{domainOf("a", "n"), domainOf("b", "n")}})
	for _, file := range []string{"a", "b"} {
		after := PartOf(fileChoice{Network: "n", File: file}.Apply(both, nil))
		if !slices.Equal(after.networks(), []string{"n"}) || after.fileOf("n") != file {
			t.Errorf("choosing %s gives %v", file, after.Domains)
		}
	}
}

// A transaction drops the tasks of a write that fails, and then writes again.
func TestTheReviewOutlastsAFailedWrite(t *testing.T) {
	domains := []spec.Domain{{Subnets: []netip.Prefix{netip.MustParsePrefix("10.1.0.0/24")}}}
	r := newReview(desired.Snapshot{}, domains, model.Failure{}, false)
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
