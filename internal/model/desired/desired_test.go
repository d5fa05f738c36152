package desired_test

import (
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"testing"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
	"nomad-bridge-cni/pkg/portmap"
)

// packet is the first of a connection, as the forward or postrouting hook sees it.
type packet struct {
	src, dst netip.Addr
	in, out  string
	// mapped means that it came to a host port.
	mapped bool
}

// meets reports whether the first rule of a stage that decides on p has the action.
func (p packet) meets(state desired.State, backend model.Backend, stage firewall.Stage, action firewall.Action) bool {
	within := func(m firewall.Match[netip.Prefix], addr netip.Addr) bool {
		return !m.Set() || m.Value.Contains(addr) != m.Not
	}
	on := func(m firewall.Match[string], link string) bool {
		return !m.Set() || model.LinkPattern(m.Value).Matches(link) != m.Not
	}
	conns := []firewall.Conn{firewall.AnyConn, firewall.Unanswered}
	if p.mapped {
		conns = []firewall.Conn{firewall.AnyConn, firewall.Mapped, firewall.MappedInbound, firewall.Solicited, firewall.Unanswered}
	}
	for _, r := range (firewall.Target{Rules: state.Rules}).RulesOf(backend) {
		decides := r.Stage == stage && r.Action != firewall.ClampMSS && r.Action != firewall.SetMark && !r.Marked && !r.FromHost
		if decides && slices.Contains(conns, r.Conn) && within(r.Src, p.src) && within(r.Dst, p.dst) && on(r.In, p.in) && on(r.Out, p.out) {
			return r.Action == action
		}
	}
	return false
}

// strangers are in no allowFrom of these tests.
var strangers = map[model.Family]netip.Addr{model.IPv4: netip.MustParseAddr("203.0.113.9"), model.IPv6: netip.MustParseAddr("2001:db8:9::9")}

// inbound returns a packet from the uplink to one of rec's addresses.
func inbound(rec *model.Attachment, src, dst netip.Addr, mapped bool) packet {
	p := packet{src: src, dst: dst, in: "uplink", out: "veth", mapped: mapped}
	for _, subnet := range rec.Network.Subnets {
		if subnet.Prefix.Contains(dst) && subnet.Link != "" {
			p.out = subnet.Link
		}
	}
	return p
}

// masquerading says which of a container's connections get the host's address.
type masquerading struct{ outbound, clients, hairpin bool }

func masqueradingOf(state desired.State, rec *model.Attachment) masquerading {
	addr, stranger := rec.Addrs()[0], strangers[model.IPv4]
	masqueraded := func(p packet) bool {
		return p.meets(state, rec.Network.Backend, firewall.SourceNAT, firewall.Masquerade)
	}
	return masquerading{
		outbound: masqueraded(packet{src: addr, dst: stranger, out: "uplink"}),
		clients:  masqueraded(inbound(rec, stranger, addr, true)),
		hairpin:  masqueraded(inbound(rec, addr, addr, true)),
	}
}

func TestEditOfMasqueradingSparesRunningContainers(t *testing.T) {
	versions := map[masquerading]conflist{
		{outbound: true, hairpin: true}: apps,
		{hairpin: true}:                 apps.with(func(c *conflist) { c.ipMasq = false }),
		{outbound: true}:                apps.with(func(c *conflist) { c.snat = portmap.SNATNone }),
		{true, true, true}:              apps.with(func(c *conflist) { c.snat = portmap.SNATAll }),
		{}:                              apps.with(func(c *conflist) { c.ipMasq, c.snat = false, portmap.SNATNone }),
	}
	for _, kind := range []kind{bridged, ptp} {
		for wantOld, before := range versions {
			for wantYoung, after := range versions {
				before.kind, after.kind = kind, kind
				old, young := before.attach("old", 2, tcp(8080)), after.attach("young", 3, tcp(8081))
				check := func(when string, rec *model.Attachment, want masquerading, records ...*model.Attachment) {
					if got := masqueradingOf(desired.Of(ledgerOf([]conflist{after}, records...), desired.Facts{}), rec); got != want {
						t.Errorf("kind %d, from %+v to %+v, %s: %s has %+v", kind, wantOld, wantYoung, when, rec.ContainerID, got)
					}
				}
				check("after the edit", old, wantOld, old)
				check("after the next ADD", old, wantOld, old, young)
				check("after the next ADD", young, wantYoung, old, young)
				check("after the DEL", young, wantYoung, old.In(model.Removing), young)
			}
		}
	}
}

func TestBridgeServesEveryCopyInForce(t *testing.T) {
	small, jumbo := apps.with(func(c *conflist) { c.mtu = 1400 }), apps.with(func(c *conflist) { c.mtu = 9000 })
	noSNAT, dual := apps.with(func(c *conflist) { c.snat = portmap.SNATNone }), apps.with(func(c *conflist) { c.dualStack = true })
	for name, c := range map[string]struct {
		stored conflist
		rec    *model.Attachment
		want   string
	}{
		"a higher mtu waits for running containers": {jumbo, apps.attach("web", 2), "1500 true [10.1.0.1/24]"},
		"and for an ADD under way":                  {jumbo, apps.intent("web"), "1500 true [10.1.0.1/24]"},
		"but not for a dead container":              {jumbo, apps.attach("web", 2).In(model.Dead), "9000 true [10.1.0.1/24]"},
		"nor for one being removed":                 {jumbo, apps.attach("web", 2).In(model.Removing), "9000 true [10.1.0.1/24]"},
		"a lower mtu fits every port":               {small, apps.attach("web", 2), "1400 true [10.1.0.1/24]"},
		"route_localnet stays for a container":      {noSNAT, apps.attach("web", 2), "1500 true [10.1.0.1/24]"},
		"and goes with it":                          {noSNAT, apps.attach("web", 2).In(model.Removing), "1500 false [10.1.0.1/24]"},
		"a gateway stays for a container":           {apps, dual.attach("web", 2), "1500 true [10.1.0.1/24 fd00:1::1/64]"},
	} {
		bridges := desired.Of(ledgerOf([]conflist{c.stored}, c.rec), desired.Facts{}).Links.Bridges
		if len(bridges) != 1 || fmt.Sprint(bridges[0].MTU, bridges[0].Localnet, bridges[0].Gateways) != c.want {
			t.Errorf("%s: got %+v, want %s", name, bridges, c.want)
		}
	}
}

func TestEditOfMTULeavesTheRules(t *testing.T) {
	before := apps.with(func(c *conflist) { c.access = published })
	after, web := before.with(func(c *conflist) { c.mtu = 1400 }), before.attach("web", 2, tcp(8080))
	got, want := desired.Of(ledgerOf([]conflist{after}, web), desired.Facts{}).Rules, desired.Of(ledgerOf([]conflist{before}, web), desired.Facts{}).Rules
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
}

func TestAccessReachesAllOfANetworksContainers(t *testing.T) {
	limited := model.Access{Ingress: model.IngressPublished, AllowFrom: office}
	type drops struct{ direct, stranger, office bool }
	for name, c := range map[string]struct {
		copied model.Access
		// stored is nil if the network's file is lost.
		stored *model.Access
		want   drops
	}{
		"published":       {model.Access{Ingress: model.IngressOpen}, &published, drops{direct: true}},
		"allowFrom":       {model.Access{}, &model.Access{AllowFrom: office}, drops{stranger: true}},
		"another list":    {limited, &model.Access{AllowFrom: partners}, drops{stranger: true, office: true}},
		"limits lifted":   {limited, &model.Access{}, drops{}},
		"the file's lost": {limited, nil, drops{direct: true, stranger: true}},
	} {
		first := apps.with(func(n *conflist) { n.access = c.copied })
		var records []*model.Attachment
		for i, edit := range []func(*conflist){
			func(*conflist) {},
			func(n *conflist) { n.ipMasq = false },
			func(n *conflist) { n.backend = model.IPTables },
			func(n *conflist) { n.link, n.subnet = 1, 2 },
			func(n *conflist) { n.kind, n.subnet = ptp, 3 },
			func(n *conflist) { n.kind, n.subnet = hostAccess, 4 },
			func(n *conflist) { n.kind, n.link, n.subnet = lan, 2, 5 },
		} {
			records = append(records, first.with(edit).attach(fmt.Sprint("c", i), 2+i, tcp(uint16(8080+i))))
		}
		batch := apps.with(func(n *conflist) { n.name, n.link, n.subnet = "batch", 9, 9 })
		stored := []conflist{batch}
		if c.stored != nil {
			stored = append(stored, apps.with(func(n *conflist) { n.access = *c.stored }))
		}
		records = append(records, batch.attach("bystander", 20, tcp(9000)))
		state := desired.Of(ledgerOf(stored, records...), desired.Facts{})
		for _, rec := range records {
			dropped := func(src netip.Addr, mapped bool) bool {
				return inbound(rec, src, rec.Addrs()[0], mapped).meets(state, rec.Network.Backend, firewall.Guard, firewall.Drop)
			}
			want := c.want
			if want.direct = want.direct && rec.Network.Pools[0].Routed; rec.Network.Name == "batch" {
				want = drops{}
			}
			got := drops{dropped(strangers[model.IPv4], false), dropped(strangers[model.IPv4], true), dropped(office[0].Addr().Next(), true)}
			if got != want {
				t.Errorf("%s: %s drops %+v, want %+v", name, rec, got, want)
			}
		}
	}
}

func TestWhatEachPhaseAsksFor(t *testing.T) {
	macvlan := apps.with(func(c *conflist) { c.kind = hostAccess })
	web, heir := macvlan.attach("web", 2, tcp(8080)), macvlan.attach("heir", 2)
	web.StockRules = true
	stockHeir, unmapped := heir.In(model.Attached), web.In(model.Attached)
	stockHeir.StockRules, unmapped.Ports.Mappings = true, nil
	type asks struct {
		portSets, routes, unusedRoutes, adding int
		holder                                 string
		removals                               []model.Removal
	}
	ports := []model.Removal{{Owner: web.Owner()}}
	all := func(addrs ...netip.Addr) []model.Removal {
		return []model.Removal{{Owner: web.Owner(), Stock: true, Addrs: addrs}}
	}
	addr := web.Addrs()[0]
	for name, c := range map[string]struct {
		records []*model.Attachment
		want    asks
	}{
		"adding":                       {[]*model.Attachment{web.In(model.Adding)}, asks{adding: 1}},
		"attached":                     {[]*model.Attachment{web}, asks{portSets: 1, routes: 1, holder: "web"}},
		"its mappings taken away":      {[]*model.Attachment{unmapped}, asks{routes: 1, holder: "web", removals: ports}},
		"dead":                         {[]*model.Attachment{web.In(model.Dead)}, asks{removals: ports}},
		"removing":                     {[]*model.Attachment{web.In(model.Removing)}, asks{unusedRoutes: 1, removals: all(addr)}},
		"its address has a new owner":  {[]*model.Attachment{web.In(model.Removing), heir}, asks{routes: 1, holder: "heir", removals: all(addr)}},
		"that has stock rules as well": {[]*model.Attachment{web.In(model.Removing), stockHeir}, asks{routes: 1, holder: "heir", removals: all()}},
	} {
		s := desired.Of(ledgerOf([]conflist{macvlan}, c.records...), desired.Facts{})
		got := asks{len(s.Rules.PortSets), len(s.Links.Routes), len(s.Links.Unused.Routes), len(s.Rules.Adding), s.Rules.Holders[addr], s.Rules.Removals}
		if fmt.Sprint(got) != fmt.Sprint(c.want) || !slices.Contains(s.Rules.Recorded, addr) {
			t.Errorf("%s: got %+v, want %+v; recorded are %v", name, got, c.want, s.Rules.Recorded)
		}
	}
}

func TestNewestContainerGetsAContestedPort(t *testing.T) {
	old, young := apps.attach("old", 2, tcp(8080)), apps.attach("young", 3, tcp(8080))
	repeated := old.In(model.Attached)
	repeated.Order = young.Order + 1
	s := ledgerOf([]conflist{apps}, young, old)
	for name, c := range map[string]struct {
		ledger desired.Snapshot
		want   string
	}{
		"both run":             {s, "young"},
		"the newer dies":       {s.With(young.In(model.Dead)), "old"},
		"the older is renewed": {s.With(repeated), "old"},
	} {
		forward, ok := firewall.Resolve(desired.Of(c.ledger, desired.Facts{}).Rules.PortSets).Lookup(firewall.Socket{
			Protocol: portmap.TCP.Number(), AddrPort: netip.MustParseAddrPort("192.0.2.10:8080"),
		})
		if !ok || forward.By.Owner.ContainerID != c.want {
			t.Errorf("%s: the port leads to %v, want %s", name, forward.To, c.want)
		}
	}
}

func TestHostLinkComesFromItsFileOrARunningContainer(t *testing.T) {
	first := apps.with(func(c *conflist) { c.kind = hostAccess })
	small, jumbo := first.with(func(c *conflist) { c.mtu = 1400 }), first.with(func(c *conflist) { c.mtu = 9000 })
	for name, c := range map[string]struct {
		leases  []model.HostLease
		records []*model.Attachment
		mtus    []int
	}{
		"not leased yet":   {nil, []*model.Attachment{first.intent("web")}, nil},
		"the file counts":  {[]model.HostLease{{Link: jumbo.hostLink()}}, []*model.Attachment{first.attach("web", 2)}, []int{9000}},
		"being released":   {[]model.HostLease{{Link: first.hostLink(), Releasing: true}}, nil, nil},
		"the file is lost": {nil, []*model.Attachment{first.attach("web", 2)}, []int{1500}},
		"copies differ":    {nil, []*model.Attachment{small.attach("old", 2), jumbo.attach("young", 3)}, []int{1400}},
	} {
		s := ledgerOf([]conflist{first}, c.records...)
		s.HostLeases = c.leases
		var mtus []int
		for _, link := range desired.Of(s, desired.Facts{}).Links.HostLinks {
			mtus = append(mtus, link.MTU)
		}
		if !slices.Equal(mtus, c.mtus) {
			t.Errorf("%s: got links with the MTUs %v, want %v", name, mtus, c.mtus)
		}
	}
}

func TestLocalnetIsNeverWithoutItsGuard(t *testing.T) {
	for _, kind := range []kind{bridged, ptp, hostAccess} {
		rec := apps.with(func(c *conflist) { c.kind, c.dualStack = kind, true }).attach("web", 2)
		for _, guarded := range []bool{true, false} {
			if !guarded {
				rec.Network.Chains = rec.Network.Chains[1:] // IPv6 alone
			}
			links := desired.Of(ledgerOf(nil, rec), desired.Facts{}).Links
			on := slices.ContainsFunc(links.Bridges, func(b model.Bridge) bool { return b.Localnet }) ||
				slices.ContainsFunc(links.HostLinks, func(l model.HostLink) bool { return l.Localnet }) ||
				slices.ContainsFunc(links.Veths, func(v model.Veth) bool { return v.Localnet })
			if on != guarded {
				t.Errorf("kind %d with IPv4 chains %t: got %+v", kind, guarded, links)
			}
		}
	}
}

const randomLedgers = 1000

func TestOfLeavesItsInputAsItIs(t *testing.T) {
	for seed := range uint64(randomLedgers) {
		g, twin := newGenerator(seed), newGenerator(seed)
		desired.Of(g.ledger, desired.Facts{})
		rec := g.next()
		desired.Of(g.ledger.With(rec), desired.Facts{})
		if !reflect.DeepEqual(g.ledger, twin.ledger) || !reflect.DeepEqual(rec, twin.next()) {
			t.Fatalf("seed %d: the input has changed", seed)
		}
	}
}

func TestSharedStateDoesNotDependOnTheOrderOfAttachments(t *testing.T) {
	for seed := range uint64(randomLedgers) {
		g := newGenerator(seed)
		reordered := g.ledger
		reordered.Attachments = g.shuffled()
		if got, want := desired.Of(reordered, desired.Facts{}).Shared(), desired.Of(g.ledger, desired.Facts{}).Shared(); !reflect.DeepEqual(got, want) {
			t.Fatalf("seed %d:\ngot  %+v\nwant %+v", seed, got, want)
		}
	}
}

func TestStoredLimitsDropStrangersForEveryRunningContainer(t *testing.T) {
	probes := map[string]int{}
	for seed := range uint64(randomLedgers) {
		s := newGenerator(seed).ledger
		state := desired.Of(s, desired.Facts{})
		for _, rec := range s.In(model.Attached) {
			stored := s.Network(rec.Network.Name)
			if stored == nil {
				continue
			}
			for _, addr := range rec.Addrs() {
				probe := func(limit string, mapped bool) {
					probes[limit]++
					if !inbound(rec, strangers[model.FamilyOf(addr)], addr, mapped).meets(state, rec.Network.Backend, firewall.Guard, firewall.Drop) {
						t.Fatalf("seed %d: %s does not hold for %s at %s in %+v", seed, limit, rec, addr, state.Rules.Subnets)
					}
				}
				if stored.Access.Ingress == model.IngressPublished && rec.Network.Pools[0].Routed {
					probe("published", false)
				}
				if len(stored.Access.AllowFrom) > 0 && len(rec.Ports.Mappings) > 0 {
					probe("allowFrom", true)
				}
			}
		}
	}
	if min(probes["published"], probes["allowFrom"]) < randomLedgers/4 {
		t.Errorf("too few containers had a limit: %v", probes)
	}
}
