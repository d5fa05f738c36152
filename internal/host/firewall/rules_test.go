package firewall_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

var prefix = netip.MustParsePrefix

func prefixes(texts ...string) []netip.Prefix {
	var list []netip.Prefix
	for _, text := range texts {
		list = append(list, prefix(text))
	}
	return list
}

type edit func(*model.Subnet)

// bridge returns a masqueraded subnet behind br0, with some edits.
func bridge(edits ...edit) model.Subnet {
	s := model.Subnet{
		Backend: model.NFTables, Prefix: prefix("10.1.0.0/24"), Link: "br0",
		Routed: true, Outbound: true, Masquerade: true, Ingress: model.IngressOpen, SNAT: portmap.SNATHairpin,
	}
	for _, edit := range edits {
		edit(&s)
	}
	return s
}

func private(s *model.Subnet)    { s.Private = true }
func published(s *model.Subnet)  { s.Ingress = model.IngressPublished }
func ptp(s *model.Subnet)        { s.Link = "" }
func onIPTables(s *model.Subnet) { s.Backend = model.IPTables }
func spanned(s *model.Subnet)    { s.Span = prefix("10.0.0.0/12") }
func office(s *model.Subnet)     { s.AllowFrom = prefixes("192.0.2.0/24", "2001:db8::/32") }
func vpn(s *model.Subnet)        { s.NoMasquerade = prefixes("100.64.0.0/10") }

func second(s *model.Subnet) {
	s.Prefix = prefix("10.2.0.0/24")
	s.Link = "br1"
}

// lan makes it a subnet that the host only has a link to, and whose replies take another way.
func lan(s *model.Subnet) {
	*s = model.Subnet{Backend: s.Backend, Prefix: s.Prefix, Link: s.Link, Indirect: true}
}

func part(s *model.Subnet) {
	s.Peers = s.Prefix
	s.Prefix = prefix("10.1.0.8/30")
	s.Part = true
	s.Outbound = false
}

func of(subnets ...model.Subnet) firewall.Target {
	return firewall.Target{Rules: model.Rules{Subnets: subnets}}
}

func joined(want firewall.Target) firewall.Target {
	want.Joined = [][]netip.Prefix{prefixes("10.1.0.0/24", "10.2.0.0/24", "fd00:2::/64")}
	return want
}

func condition[T comparable](name string, m firewall.Match[T]) string {
	switch {
	case !m.Set():
		return ""
	case m.Not:
		return fmt.Sprintf("%s !%v", name, m.Value)
	}
	return fmt.Sprintf("%s %v", name, m.Value)
}

var (
	actionWords = map[firewall.Action]string{
		firewall.Accept: "accept", firewall.Drop: "drop", firewall.Return: "return",
		firewall.Masquerade: "masquerade", firewall.ClampMSS: "clamp", firewall.SetMark: "mark",
	}
	connWords = map[firewall.Conn]string{
		firewall.Mapped: "mapped", firewall.MappedInbound: "mapped-inbound", firewall.MappedLoopback: "mapped-loopback",
		firewall.Solicited: "solicited", firewall.Unanswered: "unanswered", firewall.Invalid: "invalid",
		firewall.Translated: "translated", firewall.Settled: "settled", firewall.SettledDirect: "settled-direct",
	}
)

// words spells a rule as "ACTION CONDITIONS: PURPOSE".
func words(r firewall.Rule) string {
	parts := []string{
		actionWords[r.Action], connWords[r.Conn],
		condition("from", r.Src), condition("in", r.In), condition("to", r.Dst), condition("out", r.Out),
	}
	if r.FromHost {
		parts = append(parts, "from the host")
	}
	if r.Marked || r.Action == firewall.SetMark {
		parts = append(parts, fmt.Sprintf("bit %#x", r.Mark()))
	}
	if r.Port != 0 {
		parts = append(parts, fmt.Sprintf("port %d/%s", r.Port, r.Protocol))
	}
	return strings.Join(strings.Fields(strings.Join(parts, " ")), " ") + ": " + r.Purpose
}

// ruleCases maps a name to a desired state, and to the rules that it should have, one on a line.
type ruleCases map[string]struct {
	want  firewall.Target
	rules string
}

// check compares a backend's rules of one stage, less those that have the ignored purposes.
func (cases ruleCases) check(t *testing.T, backend model.Backend, stage firewall.Stage, ignored ...string) {
	t.Helper()
	for name, c := range cases {
		var got, want []string
		for _, r := range c.want.RulesOf(backend) {
			if r.Stage == stage && !slices.Contains(ignored, r.Purpose) {
				got = append(got, words(r))
			}
		}
		for line := range strings.Lines(strings.TrimSpace(c.rules)) {
			want = append(want, strings.TrimSpace(line))
		}
		if !slices.Equal(got, want) {
			t.Errorf("%s: got\n%s\nwant\n%s", name, strings.Join(got, "\n"), strings.Join(want, "\n"))
		}
	}
}

func TestGuardRulesOfEachKindOfSubnet(t *testing.T) {
	sealed := of(bridge(lan))
	sealed.Sealed = []model.Family{model.IPv4}
	guarded := of(bridge(lan))
	guarded.LoopbackGuards = []model.LoopbackGuard{{Backend: model.NFTables, Link: model.EveryLink}}
	ruleCases{
		"a bridge": {of(bridge()), `
			drop mapped-loopback to 10.1.0.0/24 out br0: localhost ports stay on this host
			clamp from 10.1.0.0/24 in br0: MSS fits the route
			clamp to 10.1.0.0/24 out br0: MSS fits the route
			drop invalid from 10.1.0.0/24 in br0 out !br0: invalid packets`},
		"IPv6, routed": {of(bridge(func(s *model.Subnet) { s.Prefix, s.Masquerade = prefix("fd00:1::/64"), false })), `
			clamp from fd00:1::/64 in br0: MSS fits the route
			clamp to fd00:1::/64 out br0: MSS fits the route`},
		"ptp with noMasquerade": {of(bridge(ptp, vpn)), `
			drop mapped-loopback to 10.1.0.0/24: localhost ports stay on this host
			clamp from 10.1.0.0/24: MSS fits the route
			clamp to 10.1.0.0/24: MSS fits the route
			return invalid from 10.1.0.0/24 to 100.64.0.0/10: noMasquerade
			drop invalid from 10.1.0.0/24 to !10.1.0.0/24: invalid packets`},
		"a part with a span": {of(bridge(part, spanned)), `
			drop invalid from 10.1.0.8/30 in br0 to !10.0.0.0/12 out !br0: invalid packets`},
		"a span": {of(bridge(spanned, func(s *model.Subnet) { s.Masquerade = false })), `
			drop mapped-loopback to 10.1.0.0/24 out br0: localhost ports stay on this host
			clamp from 10.1.0.0/24 in br0: MSS fits the route
			clamp to 10.1.0.0/24 out br0: MSS fits the route
			drop invalid from !10.0.0.0/12 to 10.0.0.0/12 out !br0: no relay to the span`},
		"a LAN, sealed": {sealed, `
			drop mapped from 10.1.0.0/24 in br0: closed until the admin chain is whole
			drop mapped to 10.1.0.0/24 out br0: closed until the admin chain is whole
			drop mapped-loopback to 10.1.0.0/24 out br0: localhost ports stay on this host
			clamp mapped from 10.1.0.0/24 in br0: MSS fits the route
			clamp mapped to 10.1.0.0/24 out br0: MSS fits the route
			drop invalid from 10.1.0.0/24 in br0 out !br0: invalid packets`},
		"a LAN, with every link guarded": {guarded, `
			drop from 127.0.0.0/8 in !lo: stays on this host
			drop mapped-loopback in !lo: stays on this host
			clamp mapped from 10.1.0.0/24 in br0: MSS fits the route
			clamp mapped to 10.1.0.0/24 out br0: MSS fits the route
			drop invalid from 10.1.0.0/24 in br0 out !br0: invalid packets`},
		"the other backend's": {of(bridge(onIPTables)), ``},
	}.check(t, model.NFTables, firewall.Guard, "settled connections")
}

func TestSettledConnectionsSkipTheGuard(t *testing.T) {
	sealed := of(bridge())
	sealed.Sealed = []model.Family{model.IPv4}
	for name, c := range map[string]struct {
		want  firewall.Target
		first string
	}{
		"by default":                    {of(bridge(private)), "return settled: settled connections"},
		"unless allowFrom may end them": {of(bridge(), bridge(second, office)), "return settled-direct: settled connections"},
		"not while a subnet is sealed":  {sealed, "drop from 10.1.0.0/24 in br0: closed until the admin chain is whole"},
	} {
		if got := words(c.want.RulesOf(model.NFTables)[0]); got != c.first {
			t.Errorf("%s: the first rule is %q, want %q", name, got, c.first)
		}
	}
}

func TestRulesOfAccess(t *testing.T) {
	ipv6 := func(s *model.Subnet) { s.Prefix = prefix("fd00:2::/64") }
	siblings := func(s *model.Subnet) { s.Siblings = prefixes("10.3.0.0/24") }
	ruleCases{
		"open": {of(bridge()), ``},
		"published": {of(bridge(published, vpn)), `
			return mapped to 10.1.0.0/24 out br0: mapped ports
			drop unanswered in !br0 to 10.1.0.0/24 out br0: ingress published`},
		"private": {of(bridge(private, vpn)), `
			return mapped to 10.1.0.0/24 out br0: mapped ports
			return from 100.64.0.0/10 to 10.1.0.0/24 out br0: from noMasquerade
			drop unanswered in !br0 to 10.1.0.0/24 out br0: private unless ingress is open`},
		"private ptp": {of(bridge(private, ptp, siblings)), `
			return mapped to 10.1.0.0/24: mapped ports
			drop unanswered in !veth+ to 10.1.0.0/24: private unless ingress is open
			return from 10.3.0.0/24 to 10.1.0.0/24: from the same network
			drop unanswered from !10.1.0.0/24 to 10.1.0.0/24: private unless ingress is open`},
		"a private part": {of(bridge(private, part)), `
			return mapped to 10.1.0.8/30 out br0: mapped ports
			drop unanswered in !br0 to 10.1.0.8/30 out br0: private unless ingress is open`},
		"a part leaves its limits to the whole": {of(bridge(published, office, part)), ``},
		"joined with a subnet of each family": {joined(of(bridge(private), bridge(second, ptp), bridge(second, ipv6))), `
			return mapped to 10.1.0.0/24 out br0: mapped ports
			return from 10.2.0.0/24 in veth+ to 10.1.0.0/24 out br0: from a joined subnet
			drop unanswered in !br0 to 10.1.0.0/24 out br0: private unless ingress is open`},
		"allowFrom": {of(bridge(office)), `
			return mapped-inbound from 192.0.2.0/24 to 10.1.0.0/24 out br0: allowFrom
			drop mapped-inbound in !br0 to 10.1.0.0/24 out br0: not in allowFrom`},
		"allowFrom on a LAN limits the neighbours too": {of(bridge(lan, office)), `
			return mapped-inbound from 192.0.2.0/24 to 10.1.0.0/24 out br0: allowFrom
			drop mapped-inbound to 10.1.0.0/24 out br0: not in allowFrom`},
		"every allowFrom precedes every ingress": {of(bridge(published), bridge(second, office)), `
			return mapped-inbound from 192.0.2.0/24 to 10.2.0.0/24 out br1: allowFrom
			drop mapped-inbound in !br1 to 10.2.0.0/24 out br1: not in allowFrom
			return mapped to 10.1.0.0/24 out br0: mapped ports
			drop unanswered in !br0 to 10.1.0.0/24 out br0: ingress published`},
		"a span is exempt from both": {of(bridge(spanned, published, office)), `
			return from 10.0.0.0/12 to 10.1.0.0/24 out br0: from the span
			return mapped-inbound from 192.0.2.0/24 to 10.1.0.0/24 out br0: allowFrom
			drop mapped-inbound in !br0 to 10.1.0.0/24 out br0: not in allowFrom
			return mapped to 10.1.0.0/24 out br0: mapped ports
			drop unanswered in !br0 to 10.1.0.0/24 out br0: ingress published`},
	}.check(t, model.NFTables, firewall.Guard, "localhost ports stay on this host", "MSS fits the route", "invalid packets", "noMasquerade",
		"settled connections", "no relay to the span")
}

func TestAcceptsAreInIPTablesOnEitherBackend(t *testing.T) {
	cases := ruleCases{
		"open": {of(bridge()), `
			accept from 10.1.0.0/24 in br0: outbound
			accept to 10.1.0.0/24 out br0: ingress open`},
		"published": {of(bridge(published, onIPTables)), `
			accept from 10.1.0.0/24 in br0: outbound
			accept solicited to 10.1.0.0/24 out br0: replies and mapped ports`},
		"private, with a span": {of(bridge(private, vpn, spanned)), `
			accept from 10.1.0.0/24 in br0: outbound
			accept solicited to 10.1.0.0/24 out br0: replies and mapped ports
			accept from 100.64.0.0/10 to 10.1.0.0/24 out br0: from noMasquerade
			accept from 10.0.0.0/12 to 10.1.0.0/24 out br0: from the span`},
		"a span without outbound traffic": {of(bridge(spanned, func(s *model.Subnet) { s.Outbound = false })), `
			accept mapped from 10.1.0.0/24 in br0: mapped ports
			accept mapped to 10.1.0.0/24 out br0: mapped ports
			accept from 10.0.0.0/12 to 10.1.0.0/24 out br0: from the span
			accept from 10.1.0.0/24 in br0 to 10.0.0.0/12: to the span`},
		"an open part": {of(bridge(part)), `
			accept to 10.1.0.8/30 out br0: ingress open`},
	}
	cases.check(t, model.IPTables, firewall.Admit)
	for name, c := range cases {
		ruleCases{name: {c.want, ``}}.check(t, model.NFTables, firewall.Admit)
	}
}

func TestWhoIsMasqueraded(t *testing.T) {
	keepSource := func(s *model.Subnet) { s.KeepSourceOn, s.Mark = "eth0", 0x40 }
	routedMasqAll := func(s *model.Subnet) { s.Masquerade, s.SNAT = false, portmap.SNATAll }
	bypassed := func(s *model.Subnet) {
		s.Masquerade, s.SNAT, s.Bypass = false, portmap.SNATNone, prefixes("192.0.2.0/24")
	}
	ruleCases{
		"a bridge": {of(bridge()), `
			masquerade mapped-inbound from 10.1.0.0/24 to 10.1.0.0/24: hairpin
			masquerade mapped-inbound from 127.0.0.0/8 to 10.1.0.0/24 out br0: localhost
			return from 10.1.0.0/24 to 224.0.0.0/4: multicast keeps its source
			masquerade from 10.1.0.0/24 to !10.1.0.0/24 out !br0: ipMasq`},
		"noMasquerade follows the other subnets": {of(bridge(vpn, spanned, func(s *model.Subnet) { s.SNAT = portmap.SNATNone }), bridge(second, routedMasqAll)), `
			masquerade mapped-inbound to 10.2.0.0/24 out br1: masqAll
			return from 10.1.0.0/24 to 224.0.0.0/4: multicast keeps its source
			return from 10.1.0.0/24 to 100.64.0.0/10: noMasquerade
			masquerade from 10.1.0.0/24 to !10.0.0.0/12 out !br0: ipMasq`},
		"a LAN": {of(bridge(lan)), `
			masquerade mapped-inbound to 10.1.0.0/24 out br0: replies would bypass the host`},
		"a LAN that keeps some sources": {of(bridge(lan, keepSource)), `
			masquerade mapped-inbound to 10.1.0.0/24 out br0 bit 0x40: replies would bypass the host
			masquerade mapped-inbound to 10.1.0.0/24 out br0 from the host: the host's own clients
			masquerade mapped-inbound from 10.1.0.0/24 to 10.1.0.0/24 out br0: hairpin`},
		"clients behind another interface": {of(bridge(bypassed)), `
			masquerade mapped-inbound from 192.0.2.0/24 to 10.1.0.0/24 out br0: replies would bypass the host`},
	}.check(t, model.NFTables, firewall.SourceNAT)
	ruleCases{
		"the containers' own chains serve hairpin": {of(bridge(onIPTables)), `
			return from 10.1.0.0/24 to 224.0.0.0/4: multicast keeps its source
			masquerade from 10.1.0.0/24 to !10.1.0.0/24 out !br0: ipMasq`},
	}.check(t, model.IPTables, firewall.SourceNAT)
}

// resolver leaves port 53 of the stub resolver's address to the host.
var resolver = model.Exemption{
	Listener: model.Listener{Protocol: portmap.UDP, At: netip.MustParseAddrPort("127.0.0.53:53")},
	Backend:  model.NFTables, Container: netip.MustParseAddr("10.1.0.2"),
}

func TestRulesForTheHostsOwnAddresses(t *testing.T) {
	guard := func(link model.LinkPattern) firewall.Target {
		return firewall.Target{Rules: model.Rules{LoopbackGuards: []model.LoopbackGuard{{Backend: model.NFTables, Link: link}, {Backend: model.IPTables, Link: "br9"}}}}
	}
	ruleCases{
		"one link": {guard("br0"), `
			drop from 127.0.0.0/8 in br0: stays off br0
			return translated in br0 to 127.0.0.0/8: stays off br0
			drop in br0 to 127.0.0.0/8: stays off br0`},
		"every link": {guard(model.EveryLink), `
			drop from 127.0.0.0/8 in !lo: stays on this host
			return translated in !lo to 127.0.0.0/8: stays on this host
			drop in !lo to 127.0.0.0/8: stays on this host`},
	}.check(t, model.NFTables, firewall.Input)
	ruleCases{
		"a listener": {firewall.Target{Rules: model.Rules{Exemptions: []model.Exemption{resolver}}}, `
			return to 127.0.0.53/32 port 53/udp: leaves this address to the host`},
	}.check(t, model.NFTables, firewall.Exempt)
}

// A rule whose comment names a wanted subnet is never kept as an orphan. So a change of a
// rule's purpose replaces the old rule, in the same transaction.
func TestEveryRuleOfASubnetIsReplacedWithIt(t *testing.T) {
	want := joined(of(bridge(spanned, office), bridge(spanned, private, part), bridge(second, private)))
	for _, backend := range []model.Backend{model.IPTables, model.NFTables} {
		for _, r := range want.RulesOf(backend) {
			r.Purpose = "an earlier release's words"
			if new(firewall.Findings).KeepOrphanRule(want, backend, r.Comment()) {
				t.Errorf("%s would stay", words(r))
			}
		}
	}
}
