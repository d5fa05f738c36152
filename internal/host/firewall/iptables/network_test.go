package iptables

import (
	"net/netip"
	"testing"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/pkg/portmap"
)

func TestRulesAreSpelledAsIPTablesSavePrintsThem(t *testing.T) {
	subnet := netip.MustParsePrefix("10.1.0.0/24")
	inside := firewall.Match[netip.Prefix]{Value: subnet}
	outside := firewall.Match[netip.Prefix]{Value: subnet, Not: true}
	const comment = `-m comment --comment "10.1.0.0/24 the host\'s rule"`
	for _, c := range []struct {
		rule               firewall.Rule
		conditions, target string
	}{
		{
			firewall.Rule{Src: inside, Dst: outside, In: firewall.Match[string]{Value: "veth+"}, Out: firewall.Match[string]{Value: "br0", Not: true}},
			"-s 10.1.0.0/24 ! -d 10.1.0.0/24 -i veth+ ! -o br0", "ACCEPT",
		},
		{firewall.Rule{Conn: firewall.Mapped, Action: firewall.Return}, "-m conntrack --ctstate DNAT", "RETURN"},
		{firewall.Rule{Conn: firewall.Solicited}, "-m conntrack --ctstate RELATED,ESTABLISHED,DNAT", "ACCEPT"},
		{firewall.Rule{Conn: firewall.Unanswered, Action: firewall.Drop}, "-m conntrack ! --ctstate RELATED,ESTABLISHED", "DROP"},
		{firewall.Rule{Conn: firewall.Invalid, Action: firewall.Drop}, "-m conntrack --ctstate INVALID", "DROP"},
		{
			firewall.Rule{Conn: firewall.MappedLoopback, Action: firewall.Drop},
			"-m conntrack --ctstate DNAT --ctorigdst 127.0.0.0/8 --ctdir ORIGINAL", "DROP",
		},
		{
			firewall.Rule{Conn: firewall.MappedInbound, FromHost: true, Action: firewall.Masquerade},
			"-m conntrack --ctstate DNAT --ctdir ORIGINAL -m addrtype --src-type LOCAL", "MASQUERADE",
		},
		{
			firewall.Rule{Conn: firewall.Mapped, Action: firewall.ClampMSS},
			"-p tcp -m tcp --tcp-flags SYN,RST SYN -m conntrack --ctstate DNAT", "TCPMSS --clamp-mss-to-pmtu",
		},
		{firewall.Rule{Dst: inside, Action: firewall.SetMark}, "-d 10.1.0.0/24", "MARK --set-xmark 0x2000/0x2000"},
		{firewall.Rule{Marked: true, OtherMark: 0x40, Action: firewall.Masquerade}, "-m mark --mark 0x40/0x40", "MASQUERADE"},
		{firewall.Rule{Protocol: portmap.UDP, Port: 53, Action: firewall.Return}, "-p udp -m udp --dport 53", "RETURN"},
	} {
		c.rule.Subnet = subnet
		c.rule.Purpose = "the host's rule"
		got := render(c.rule)
		if want := c.conditions + " " + comment + " -j " + c.target; got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
		if owner := firewall.SubnetOf(Split(got).Value("--comment")); owner != subnet {
			t.Errorf("%s is read as a rule of %s", got, owner)
		}
	}
}
