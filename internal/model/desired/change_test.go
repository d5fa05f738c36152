package desired_test

import (
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"testing"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
	"nomad-bridge-cni/pkg/portmap"
)

func TestWhichCallsLeaveTheSharedStateAsItIs(t *testing.T) {
	noMasq, jumbo := apps.with(func(c *conflist) { c.ipMasq = false }), apps.with(func(c *conflist) { c.mtu = 9000 })
	onLAN := apps.with(func(c *conflist) { c.kind, c.ipMasq = lan, false })
	web, next := apps.attach("web", 2, tcp(8080)), apps.attach("next", 3, tcp(8081))
	for name, c := range map[string]struct {
		ledger desired.Snapshot
		rec    *model.Attachment
		want   bool
	}{
		"the start of an ADD":               {ledgerOf([]conflist{apps}), apps.intent("web"), true},
		"the first container":               {ledgerOf([]conflist{apps}), web, true},
		"another":                           {ledgerOf([]conflist{apps}, web), next, true},
		"the last DEL":                      {ledgerOf([]conflist{apps}, web), web.In(model.Removing), true},
		"a network that is not stored":      {ledgerOf(nil, web), next, false},
		"other masquerading than the rest":  {ledgerOf([]conflist{noMasq}, web), noMasq.attach("next", 3), false},
		"one more of the stored setting":    {ledgerOf([]conflist{noMasq}, web, noMasq.attach("new", 4)), noMasq.attach("next", 3), true},
		"one more of the earlier setting":   {ledgerOf([]conflist{noMasq}, web, noMasq.attach("new", 4)), next, false},
		"the last DEL of an earlier copy":   {ledgerOf([]conflist{jumbo}, web), web.In(model.Removing), false},
		"a DEL that leaves one of its copy": {ledgerOf([]conflist{jumbo}, web, next), web.In(model.Removing), true},
		"a container that is a subnet":      {ledgerOf([]conflist{onLAN}), onLAN.attach("web", 2, tcp(8080)), false},
	} {
		if _, got := desired.ChangeOf(c.ledger, c.rec); got != c.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

// claimsPorts reports whether a transaction refuses rec if it has another's port.
func claimsPorts(whole desired.Snapshot, rec *model.Attachment) bool {
	pending := slices.ContainsFunc(whole.In(model.Adding, model.Removing), func(other *model.Attachment) bool { return other.Key() == rec.Key() })
	return rec.Network.RefusePorts && len(rec.Ports.Mappings) > 0 && (rec.Phase == model.Adding || (rec.Phase == model.Attached && !pending))
}

// sampleOf returns what the fast path of package reconcile reads of a ledger.
func sampleOf(whole desired.Snapshot, d *ledger.Digest, rec *model.Attachment) desired.Snapshot {
	own, ready := rec.Key(), desired.Snapshot{Attachments: whole.In(model.Attached)}
	keys := d.Sample(own)
	if d.Attached(own) {
		keys = append(keys, own)
	}
	s := desired.Snapshot{Networks: whole.Networks, HostLeases: whole.HostLeases}
	for _, key := range keys {
		s.Attachments = append(s.Attachments, ready.Find(key))
	}
	switch {
	case claimsPorts(whole, rec):
		s.Attachments = append(s.Attachments, whole.In(model.Adding, model.Removing)...)
	case rec.Phase == model.Removing && !d.Attached(own):
		if intent := (desired.Snapshot{Attachments: whole.In(model.Adding)}).Find(own); intent != nil {
			s.Attachments = append(s.Attachments, intent)
		}
	}
	return s
}

// idleInTheWay reports whether a network without containers filters another's otherwise.
// The full comparison may then drop it, which the fast path cannot.
func idleInTheWay(s desired.Snapshot) bool {
	return slices.ContainsFunc(s.Networks, func(n model.Network) bool { return !s.Uses(n.Name) && s.CheckAccess(n) != nil })
}

// verdict says which guards refuse a record.
type verdict struct{ addrs, access, ports bool }

func verdictOf(before desired.Snapshot, rec *model.Attachment, claimsPorts bool) verdict {
	if rec.Phase == model.Removing {
		return verdict{}
	}
	s := before.With(rec)
	return verdict{s.CheckAddrs(rec) != nil, s.CheckAccess(rec.Network) != nil, claimsPorts && len(s.Rivals(rec, model.Adding, model.Attached)) > 0}
}

// host is what the kernel holds once it matches a desired state.
type host struct {
	shared   desired.State
	veths    map[string]model.Veth
	routes   map[model.Route]bool
	forwards map[firewall.Socket]forward
}

type forward struct {
	to      netip.AddrPort
	owner   portmap.Owner
	backend model.Backend
}

func hostOf(state desired.State) host {
	h := host{state.Shared(), map[string]model.Veth{}, map[model.Route]bool{}, map[firewall.Socket]forward{}}
	state.Links.Unused = model.Unused{}
	h.apply(desired.Change{After: state.Rules.PortSets, Links: state.Links})
	return h
}

// String spells out the addresses, which fmt does not do in unexported fields.
func (h host) String() string {
	forwards := map[string]string{}
	for socket, f := range h.forwards {
		forwards[fmt.Sprint(socket.Protocol, socket.AddrPort)] = fmt.Sprint(f.to, f.owner, f.backend)
	}
	return fmt.Sprintf("%+v\n\tveths %+v\n\troutes %v\n\tports %v", h.shared, h.veths, h.routes, forwards)
}

// apply makes a change without a look at anything else, as the fast path does.
func (h host) apply(change desired.Change) {
	for socket := range firewall.Resolve(change.Before) {
		delete(h.forwards, socket)
	}
	for socket, f := range firewall.Resolve(change.After) {
		h.forwards[socket] = forward{f.To, f.By.Owner, f.By.Backend}
	}
	for _, veth := range change.Links.Veths {
		h.veths[veth.Name] = veth
	}
	for _, route := range change.Links.Routes {
		h.routes[route] = true
	}
	for _, route := range change.Links.Unused.Routes {
		delete(h.routes, route)
	}
}

func TestFastPathEqualsTheFullComparison(t *testing.T) {
	const ledgers, calls = 900, 6
	counts := map[string]int{}
	for seed := range uint64(ledgers) {
		g := newGenerator(seed)
		// The fast path appends to a digest, so its entries may be in any order.
		d := &ledger.Digest{}
		for _, rec := range g.shuffled() {
			d.Add(rec)
		}
		for call := range calls {
			whole, rec := g.ledger, g.next()
			sample := sampleOf(whole, d, rec)
			change, sharedUnchanged := desired.ChangeOf(sample, rec)
			old := sample.Find(rec.Key())
			overlaps := d.Overlaps(rec) || (old != nil && d.Overlaps(old))
			if g.ledger = whole.With(rec); rec.Phase != model.Adding {
				d.Drop(rec.Key())
				d.Add(rec)
			}
			switch {
			case !sharedUnchanged:
				counts["shared state changes"]++
				continue
			case overlaps:
				counts["overlap"]++
				continue
			case idleInTheWay(sample.With(rec)):
				counts["an idle network is in the way"]++
				continue
			case idleInTheWay(g.ledger):
				t.Fatalf("seed %d, call %d, %s %s: the sample hides an idle network that is in the way", seed, call, rec.Phase, rec)
			}
			counts["fast, "+string(rec.Phase)]++
			if len(sample.In(model.Attached)) < len(whole.In(model.Attached)) {
				counts["fast, with running containers unread"]++
			}

			got := hostOf(desired.Of(whole))
			if slices.ContainsFunc(got.shared.Rules.Subnets, func(s model.Subnet) bool { return s.Part }) {
				counts["fast, with a subnet in parts"]++
			}
			got.apply(change)
			if rec.Phase == model.Removing {
				delete(got.veths, "veth-"+rec.ContainerID) // that is the driver's work
			}
			if want := hostOf(desired.Of(g.ledger)); !reflect.DeepEqual(got, want) {
				t.Fatalf("seed %d, call %d, %s %s:\nin place %s\nin full  %s", seed, call, rec.Phase, rec, got, want)
			}

			claims := claimsPorts(whole, rec)
			onSample, onWhole := verdictOf(sample, rec, claims), verdictOf(whole, rec, claims)
			if onSample != onWhole {
				t.Fatalf("seed %d, call %d, %s %s: refused by %+v on the sample, by %+v on the whole", seed, call, rec.Phase, rec, onSample, onWhole)
			}
			if onWhole != (verdict{}) {
				counts["fast, but refused"]++
			}
		}
	}
	for branch, least := range map[string]int{
		"fast, adding": 200, "fast, attached": 200, "fast, removing": 200, "fast, with running containers unread": 400,
		"fast, but refused": 30, "shared state changes": 400, "overlap": 400,
		"fast, with a subnet in parts": 100, "an idle network is in the way": 20,
	} {
		if counts[branch] < least {
			t.Errorf("%s: %d calls, want at least %d", branch, counts[branch], least)
		}
	}
	for _, branch := range slices.Sorted(maps.Keys(counts)) {
		t.Logf("%s: %d", branch, counts[branch])
	}
}
