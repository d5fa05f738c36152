package firewall_test

import (
	"fmt"
	"net/netip"
	"testing"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// withWeb adds a container at 10.1.0.2 whose port 80 is mapped to 8080 on every address,
// and to 8081 on 127.0.0.1.
func withWeb(want firewall.Target) firewall.Target {
	want.PortSets = []model.PortSet{{Targets: prefixes("10.1.0.2/24"), Mappings: []portmap.Mapping{
		{Protocol: portmap.TCP, HostPort: 8080, ContainerPort: 80},
		{Protocol: portmap.TCP, HostIP: netip.MustParseAddr("127.0.0.1"), HostPort: 8081, ContainerPort: 80},
		{Protocol: portmap.UDP, HostPort: 53, ContainerPort: 53},
	}}}
	return want
}

func socket(protocol portmap.Protocol, text string) firewall.Socket {
	return firewall.Socket{Protocol: protocol.Number(), AddrPort: netip.MustParseAddrPort(text)}
}

func TestWhichRuleDropsAConnection(t *testing.T) {
	const (
		stranger, colleague, neighbour, other = "203.0.113.9", "192.0.2.7", "10.1.0.3", "10.2.0.2"
		direct, mapped, local                 = "10.1.0.2:80", "198.51.100.1:8080", "127.0.0.1:8081"
		byDefault                             = "private unless ingress is open"
	)
	sealed := of(bridge())
	sealed.Sealed = []model.Family{model.IPv4}
	guarded := of(bridge())
	guarded.LoopbackGuards = []model.LoopbackGuard{{Backend: model.IPTables, Link: "br0"}}
	for name, c := range map[string]struct {
		want          firewall.Target
		client, asked string
		purpose       string
	}{
		"open":                              {of(bridge()), stranger, direct, ""},
		"private":                           {of(bridge(private)), stranger, direct, byDefault},
		"private, on iptables":              {of(bridge(private, onIPTables)), stranger, direct, byDefault},
		"private, by a mapped port":         {of(bridge(private)), stranger, mapped, ""},
		"private, from the bridge":          {of(bridge(private)), neighbour, direct, ""},
		"private, from noMasquerade":        {of(bridge(private, vpn)), "100.64.0.9", direct, ""},
		"private, from another network":     {of(bridge(private), bridge(second)), other, direct, byDefault},
		"private, from a joined one":        {joined(of(bridge(private), bridge(second))), other, direct, ""},
		"private, from a joined ptp":        {joined(of(bridge(private), bridge(second, ptp))), other, direct, ""},
		"private ptp":                       {of(bridge(private, ptp)), stranger, direct, byDefault},
		"private ptp, from a neighbour":     {of(bridge(private, ptp)), neighbour, direct, ""},
		"beside a private part":             {of(bridge(), bridge(private, part)), stranger, direct, ""},
		"in a private part":                 {of(bridge(), bridge(private, part)), stranger, "10.1.0.9:80", byDefault},
		"published, from a joined network":  {joined(of(bridge(published), bridge(second))), other, direct, "ingress published"},
		"published, from the span":          {of(bridge(published, spanned)), "10.7.0.2", direct, ""},
		"not in allowFrom":                  {of(bridge(office)), stranger, mapped, "not in allowFrom"},
		"in allowFrom":                      {of(bridge(office)), colleague, mapped, ""},
		"allowFrom spares the bridge":       {of(bridge(office)), neighbour, mapped, ""},
		"allowFrom spares the direct way":   {of(bridge(office)), stranger, direct, ""},
		"allowFrom does not lift ingress":   {of(bridge(office, published)), colleague, direct, "ingress published"},
		"a localhost port":                  {of(bridge()), stranger, local, "localhost ports stay on this host"},
		"a localhost port, from a guard":    {guarded, neighbour, local, "localhost ports stay on this host"},
		"sealed":                            {sealed, neighbour, "203.0.113.9:443", "closed until the admin chain is whole"},
		"the other family's rules are idle": {of(bridge(private, ptp)), "2001:db8::9", "[fd00:1::2]:80", ""},
	} {
		e := firewall.NewEvaluator(withWeb(c.want))
		rule, dropped := e.Drops(netip.MustParseAddr(c.client), e.Follow(socket(portmap.TCP, c.asked)))
		if rule.Purpose != c.purpose || dropped != (c.purpose != "") {
			t.Errorf("%s: dropped is %t, by %q; want %q", name, dropped, rule.Purpose, c.purpose)
		}
	}
}

func TestWhereAPortOfTheHostLeads(t *testing.T) {
	want := withWeb(of(bridge()))
	want.Exemptions = []model.Exemption{resolver}
	e := firewall.NewEvaluator(want)
	for asked, to := range map[firewall.Socket]string{
		socket(portmap.TCP, "198.51.100.1:8080"): "10.1.0.2:80",
		socket(portmap.UDP, "198.51.100.1:8080"): "198.51.100.1:8080",
		socket(portmap.TCP, "127.0.0.1:8081"):    "10.1.0.2:80",
		socket(portmap.TCP, "198.51.100.1:8081"): "198.51.100.1:8081",
		socket(portmap.UDP, "127.0.0.1:53"):      "10.1.0.2:53",
		socket(portmap.UDP, "127.0.0.53:53"):     "127.0.0.53:53",
	} {
		if got := e.Follow(asked).To.String(); got != to {
			t.Errorf("protocol %d to %s leads to %s, want %s", asked.Protocol, asked, got, to)
		}
	}
	const all = "[{0.0.0.0:53 10.1.0.2:53} {0.0.0.0:8080 10.1.0.2:80} {127.0.0.1:8081 10.1.0.2:80}]"
	if got := fmt.Sprint(e.Mappings()); got != all {
		t.Errorf("the mappings are %s, want %s", got, all)
	}
}
