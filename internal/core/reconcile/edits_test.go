package reconcile

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

func network(name, subnet string, ingress model.Ingress) *model.Network {
	prefix := netip.MustParsePrefix(subnet)
	return &model.Network{Name: name, Access: model.Access{Ingress: ingress}, Pools: []model.Pool{{
		Dir: "/leases/" + name, Ranges: model.Ranges{{Subnet: prefix, First: prefix.Addr(), Last: prefix.Addr().Next()}},
	}}}
}

func record(id string, n *model.Network, phase model.Phase, order time.Duration) *model.Attachment {
	return &model.Attachment{ContainerID: id, IfName: "eth0", Network: *n, Phase: phase, Order: order}
}

// fakeHost says whether every subnet may have a container without a record.
type fakeHost bool

const vacant, occupied fakeHost = false, true

func (h fakeHost) MayUse(netip.Prefix) bool   { return bool(h) }
func (fakeHost) abandoned(model.Network) bool { return false }

type edits []Edit

// apply returns the ledger as a transaction with no feature would leave it.
func (e edits) apply(s desired.Snapshot, host fakeHost) desired.Snapshot {
	t := &transaction{Host: &Host{}, edits: e}
	change, _ := t.changeOf(context.Background(), s, host) // only a feature can fail
	return change.After
}

// summary lists the networks, the records with their copies of networks, and the host links.
func summary(s desired.Snapshot) string {
	describe := func(n model.Network) string {
		return fmt.Sprintf("%s %s %s", n.Name, n.Pools[0].Ranges[0].Subnet, n.Access.Ingress)
	}
	var parts []string
	for _, n := range s.Networks {
		parts = append(parts, describe(n))
	}
	for _, rec := range s.Attachments {
		parts = append(parts, fmt.Sprintf("%s %s on %s", rec.ContainerID, rec.Phase, describe(rec.Network)))
	}
	for _, l := range s.HostLeases {
		parts = append(parts, l.Link.Name+" of "+l.Owner)
	}
	return strings.Join(parts, "; ")
}

func TestEditApply(t *testing.T) {
	const open, published = model.IngressOpen, model.IngressPublished
	apps, moved := network("apps", "10.1.0.0/24", published), network("apps", "10.9.0.0/24", open)
	batch := network("batch", "10.2.0.0/24", open)
	web := record("web", apps, model.Attached, 5)
	ledgerOf := func(networks []*model.Network, records ...*model.Attachment) desired.Snapshot {
		s := desired.Snapshot{Attachments: records}
		for _, n := range networks {
			s.Networks = append(s.Networks, *n)
		}
		return s
	}
	onlyApps, both := []*model.Network{apps}, []*model.Network{apps, batch}
	lease := func(link, owner string) model.HostLease {
		return model.HostLease{Link: model.HostLink{Name: link}, Owner: owner}
	}
	const (
		appsText, movedText, batchText = "apps 10.1.0.0/24 published", "apps 10.9.0.0/24 open", "batch 10.2.0.0/24 open"
		webText                        = "web attached on " + appsText
	)
	for name, c := range map[string]struct {
		before desired.Snapshot
		edit   edits
		want   []string
	}{
		"the zero edit changes nothing": {ledgerOf(both, web), edits{}, []string{appsText, batchText, webText}},
		"a new network brings its access": {
			ledgerOf([]*model.Network{batch}), edits{PutNetwork{Network: *apps}}, []string{appsText, batchText},
		},
		"an edited network keeps the access in force and the containers' copies": {
			ledgerOf(onlyApps, web), edits{PutNetwork{Network: *moved}}, []string{"apps 10.9.0.0/24 published", webText},
		},
		"an ADD cannot open a network whose file is lost": {
			ledgerOf(nil, web), edits{PutRecord{Record: record("new", moved, model.Adding, 0)}, PutNetwork{Network: *moved}},
			[]string{"apps 10.9.0.0/24 published", webText, "new adding on " + movedText},
		},
		"the newest running container stands in for a lost network": {
			ledgerOf(nil, record("dead", moved, model.Dead, 9), web, record("old", moved, model.Attached, 1)), edits{},
			[]string{appsText, "dead dead on " + movedText, webText, "old attached on " + movedText},
		},
		"a lost network keeps the limits of an older container": {
			ledgerOf(nil, record("new", moved, model.Attached, 9), web), edits{},
			[]string{"apps 10.9.0.0/24 published", "new attached on " + movedText, webText},
		},
		"access reaches the network and its running containers, and changes nothing else": {
			ledgerOf([]*model.Network{apps, network("batch", "10.2.0.0/24", published)}, web, record("job", network("batch", "10.2.0.0/24", published), model.Attached, 1)),
			edits{SetAccess{*moved}},
			[]string{"apps 10.1.0.0/24 open", "batch 10.2.0.0/24 published", "web attached on apps 10.1.0.0/24 open", "job attached on batch 10.2.0.0/24 published"},
		},
		"access alone stores no network": {ledgerOf([]*model.Network{batch}), edits{SetAccess{*apps}}, []string{batchText}},
		"network and access take effect together": {
			ledgerOf(onlyApps), edits{PutNetwork{Network: *moved, WithAccess: true}}, []string{movedText},
		},
		"an idle network gives way to one that clashes": {
			ledgerOf(both, record("dead", apps, model.Dead, 1)), edits{PutNetwork{Network: *network("new", "10.1.0.0/24", open)}},
			[]string{batchText, "new 10.1.0.0/24 open", "dead dead on " + appsText},
		},
		"a network with an ADD under way does not give way": {
			ledgerOf(onlyApps, web.In(model.Adding)), edits{PutNetwork{Network: *network("new", "10.1.0.0/24", open)}},
			[]string{appsText, "new 10.1.0.0/24 open", "web adding on " + appsText},
		},
		"a finished ADD replaces its intent, and comes first": {
			ledgerOf(onlyApps, web, record("new", apps, model.Adding, 0)), edits{PutRecord{Record: record("new", apps, model.Attached, 6)}},
			[]string{appsText, "new attached on " + appsText, webText},
		},
		"an intent stands beside the running attachment": {
			ledgerOf(onlyApps, web), edits{PutRecord{Record: record("web", apps, model.Adding, 0)}}, []string{appsText, webText, "web adding on " + appsText},
		},
		"a removal replaces both, and leaves the network": {
			ledgerOf(onlyApps, web, web.In(model.Adding)), edits{PutRecord{Record: web.In(model.Removing)}}, []string{appsText, "web removing on " + appsText},
		},
		"containers without a record are removed beside the rest": {
			ledgerOf(onlyApps, web), edits{RemoveRules{[]*model.Attachment{record("stock", batch, model.Removing, 0)}}},
			[]string{appsText, webText, "stock removing on " + batchText},
		},
		"a disowned network goes with its running containers": {
			ledgerOf(both, web, record("job", batch, model.Attached, 2), record("leaving", apps, model.Removing, 1)),
			edits{Disown{func(n model.Network) bool { return n.Name == "apps" }}},
			[]string{batchText, "job attached on " + batchText, "leaving removing on " + appsText},
		},
		"a host link replaces the one of its name": {
			desired.Snapshot{HostLeases: []model.HostLease{lease("nbh-1", "old"), lease("nbh-2", "other")}},
			edits{PutHostLease{lease("nbh-1", "new")}}, []string{"nbh-2 of other", "nbh-1 of new"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			inputs := func() string {
				text, err := json.Marshal([]any{c.before, EditsOf[PutNetwork](c.edit), EditsOf[SetAccess](c.edit), EditsOf[PutRecord](c.edit)})
				if err != nil {
					t.Fatal(err)
				}
				return string(text)
			}
			before := inputs()
			if got, want := summary(c.edit.apply(c.before, vacant)), strings.Join(c.want, "; "); got != want {
				t.Errorf("got  %s\nwant %s", got, want)
			}
			if after := inputs(); after != before {
				t.Errorf("the input changed from\n%s\nto\n%s", before, after)
			}
		})
	}
}

// A transaction writes the records whose pointers are new.
func TestAccessCopiesOnlyTheRecordsThatItChanges(t *testing.T) {
	open, published := network("apps", "10.1.0.0/24", model.IngressOpen), network("apps", "10.1.0.0/24", model.IngressPublished)
	same, other := record("same", published, model.Attached, 2), record("other", open, model.Attached, 1)
	after := edits{SetAccess{*published}}.apply(desired.Snapshot{Networks: []model.Network{*open}, Attachments: []*model.Attachment{same, other}}, vacant)
	if after.Attachments[0] != same || after.Attachments[1] == other {
		t.Errorf("got %p and %p for %p and %p", after.Attachments[0], after.Attachments[1], same, other)
	}
}

// onSharedSubnet returns a network that leases its own range of 10.1.0.0/24.
func onSharedSubnet(name, addrs string, ingress model.Ingress) *model.Network {
	n, prefix := network(name, addrs, ingress), netip.MustParsePrefix("10.1.0.0/24")
	n.Subnets = []model.Subnet{{Prefix: prefix, Routed: true}}
	return n
}

func TestIdleNetworkGivesWayOnlyOnAVacantSubnet(t *testing.T) {
	apps := onSharedSubnet("apps", "10.1.0.16/28", model.IngressOpen)
	web := record("web", apps, model.Attached, 2)
	closed, open := onSharedSubnet("idle", "10.1.0.32/28", model.IngressPublished), onSharedSubnet("idle", "10.1.0.32/28", "")
	for name, c := range map[string]struct {
		idle   *model.Network
		edit   edits
		vacant fakeHost
		stays  bool
	}{
		"its limits would close a container": {closed, edits{PutRecord{Record: web}}, vacant, false},
		"one of its records may be lost":     {closed, edits{PutRecord{Record: web}}, occupied, true},
		"it sets no limit":                   {open, edits{PutRecord{Record: web}}, vacant, true},
		"the other's ADD may still fail":     {closed, edits{PutRecord{Record: web.In(model.Adding)}}, vacant, true},
		"the edit itself stores it":          {closed, edits{PutRecord{Record: web}, PutNetwork{Network: *closed}}, vacant, true},
	} {
		after := c.edit.apply(desired.Snapshot{Networks: []model.Network{*apps, *c.idle}}, c.vacant)
		if (after.Network("idle") != nil) != c.stays || after.Network("apps") == nil {
			t.Errorf("%s: got %s", name, summary(after))
		}
	}
	busy := desired.Snapshot{Networks: []model.Network{*apps, *closed}, Attachments: []*model.Attachment{record("job", closed, model.Adding, 0)}}
	if after := (edits{PutRecord{Record: web}}).apply(busy, vacant); after.Network("idle") == nil {
		t.Errorf("a network with an ADD under way gave way: %s", summary(after))
	}
}

// Rules that no record asks for may be all that limits a container whose record is lost.
func TestSubnetWithUnrecordedContainersIsLeftOut(t *testing.T) {
	apps := onSharedSubnet("apps", "10.1.0.16/28", model.IngressOpen)
	for name, c := range map[string]struct {
		stored  []model.Network
		edit    edits
		vacant  fakeHost
		subnets int
	}{
		"at the start of an ADD":   {nil, edits{PutRecord{Record: record("web", apps, model.Adding, 0)}, PutNetwork{Network: *apps}}, occupied, 0},
		"not if it is vacant":      {nil, edits{PutNetwork{Network: *apps}}, vacant, 1},
		"nor if it is stored":      {[]model.Network{*apps}, edits{PutNetwork{Network: *apps}}, occupied, 1},
		"nor once an ADD succeeds": {nil, edits{PutRecord{Record: record("web", apps, model.Attached, 1)}, PutNetwork{Network: *apps}}, occupied, 1},
		"nor if its access is set": {nil, edits{PutNetwork{Network: *apps, WithAccess: true}}, occupied, 1},
	} {
		if got := c.edit.apply(desired.Snapshot{Networks: c.stored}, c.vacant).Network("apps").Subnets; len(got) != c.subnets {
			t.Errorf("%s: got the subnets %+v", name, got)
		}
	}
}

func TestPutKeepsTheNoteThatRulesAreLost(t *testing.T) {
	apps := network("apps", "10.1.0.0/24", "")
	for _, lost := range []bool{true, false} {
		stored := record("web", apps, model.Attached, 1)
		stored.RulesLost = lost
		after := edits{PutRecord{Record: record("web", apps, model.Attached, 2)}}.apply(desired.Snapshot{Attachments: []*model.Attachment{stored}}, vacant)
		if got := after.Find(stored.Key()).RulesLost; got != lost {
			t.Errorf("RulesLost was %t, and is %t", lost, got)
		}
	}
}
