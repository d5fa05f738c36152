package doctor

import (
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/host/trace"
	"nomad-bridge-cni/internal/linux/sysctl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// checkRouting finds routing rules (`ip rule`) that send the packets of a container's address
// the wrong way. link is where the main table sends that address.
func checkRouting(x *survey.Survey, rules *trace.Routing, c survey.Container, addr netip.Addr, link *model.Link) {
	target := trace.Target{Addr: addr, Subnet: x.SubnetOf(addr), Link: link, Routed: x.RoutedLink(c, addr) != nil}
	for _, p := range c.PortsAt(addr) {
		target.Ports = append(target.Ports, p.Mapping)
		target.Mark = hairpinMark(c, p)
	}
	for _, m := range rules.Follow(target, x.Firewalls[model.FamilyOf(addr)]) {
		f := survey.Finding{Severity: survey.ErrorIf(m.Broken), Code: survey.RouteWrong, Network: c.Network, Details: []string{m.Packets}}
		if m.RepliesTo != nil {
			f.Cause = fmt.Sprintf("policy routing sends the replies of %s to %s %s", target.Subnet, m.RepliesTo, m.Way)
			f.Fix = routeRepliesCommand(rules, target, *m.RepliesTo)
		} else {
			f.Cause = fmt.Sprintf("policy routing sends packets for %s %s, and not out of %s", target.Subnet, m.Way, link.Name)
			f.Fix = rules.AddCommand("to "+target.Subnet.String(), unix.RT_TABLE_MAIN)
		}
		x.Report(f)
	}
}

// routeRepliesCommand returns commands that send replies back the way that their requests came.
// For a client who may be anywhere, only a mark on the connection can tell that way.
func routeRepliesCommand(rules *trace.Routing, target trace.Target, o trace.Origin) string {
	if !o.Far() {
		return rules.AddCommand(fmt.Sprintf("from %s to %s", target.Subnet, o.Prefix), o.Table)
	}
	// Each uplink gets a bit of its own, among the high ones that few programs use.
	bit := uint32(1) << (24 + o.Uplink%8)
	mangle := iptables.Program(model.FamilyOf(target.Addr)) + " -t mangle -A PREROUTING"
	save := fmt.Sprintf("%s -i %s -m conntrack --ctstate NEW -j CONNMARK --set-xmark %#x/%#[3]x", mangle, conflist.Quote(o.Link.Name), bit)
	restore := fmt.Sprintf("%s -j CONNMARK --restore-mark --nfmask %#x --ctmask %#[2]x", mangle, bit)
	route := rules.AddCommand(fmt.Sprintf("from %s fwmark %#x/%#[2]x", target.Subnet, bit), o.Table)
	command := save + " && " + restore + " && " + route
	if target.Addr.Is4() {
		// Without this, rp_filter looks for the way back without the mark.
		command += " && sysctl -w " + conflist.Quote(string(sysctl.IPv4(o.Link.Name, "src_valid_mark"))) + "=1"
	}
	return command
}
