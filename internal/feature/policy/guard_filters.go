package policy

import (
	"maps"
	"math"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/host/guard"
	"nomad-bridge-cni/internal/linux/tc"
	"nomad-bridge-cni/internal/linux/xfrm"
	"nomad-bridge-cni/internal/model"
)

// The guard stands at every way out of a container's network, and drops what has no pass mark from
// the tables (tables/passmark.go):
//
//	to a container           a tc filter on what its veth sends
//	from a bridge's ports    a tc filter on what the bridge hands to the host
//	from a ptp veth          xfrm blocks for the network's subnets, and a tc filter that
//	                         keeps the veth to sources within those

var policyGuard = guard.Kind{Purpose: 16, Name: "the policy's tc guard", Area: model.InFeatureLinks}

// guardsFor returns the filters of a realm's links. ptpSubnets are those of its ptp networks.
func guardsFor(links tables.Links, ptpSubnets []netip.Prefix) (all []guard.Link) {
	marked := tc.Pass.If(tc.Mark(tables.ToContainerBits, tables.ToContainer))
	fromBridge := tc.Compile(tc.Drop, tc.Pass.If(tc.Mark(tables.FromContainer, tables.FromContainer)))
	for _, bridge := range links.Bridges {
		all = append(all, guard.Link{Name: bridge, Ingress: fromBridge})
	}
	fromPort := fromPortProgram()
	toPort := tc.Compile(tc.Drop, append([]tc.Rule{marked}, bareResets()...)...)
	for _, port := range links.Ports {
		all = append(all, guard.Link{Name: port, Ingress: fromPort, Egress: toPort})
	}
	// ARP meets no hook on ptp, and reaches only the host.
	toPTP := tc.Compile(tc.Drop, marked, tc.Pass.If(tc.EtherType(unix.ETH_P_ARP)))
	for _, veth := range slices.Sorted(maps.Keys(links.PTP)) {
		all = append(all, guard.Link{Name: veth, Ingress: fromPTPProgram(links.PTP[veth], ptpSubnets), Egress: toPTP})
	}
	return all
}

// bareResets pass a TCP reset that has neither options nor data. When the tables reset a connection
// on a bridge, the kernel sends that straight to the veth, past the rules that give pass marks.
func bareResets() []tc.Rule {
	const (
		tcpSize, tcpFlags, resetFlag     = 20, 13, 0x04
		size4, totalLength4, protocol4   = 20, 2, 9
		size6, payloadLength6, protocol6 = 40, 4, 6
	)
	isReset := func(ipSize, protocol uint32) tc.Conditions {
		isTCP := tc.Packet(protocol, 1, math.MaxUint8, unix.IPPROTO_TCP)
		return slices.Concat(isTCP, tc.Packet(ipSize+tcpFlags, 1, resetFlag, resetFlag))
	}
	return []tc.Rule{
		tc.Pass.If(tc.EtherType(unix.ETH_P_IP), tc.Packet(totalLength4, 2, math.MaxUint16, size4+tcpSize), isReset(size4, protocol4)),
		tc.Pass.If(tc.EtherType(unix.ETH_P_IPV6), tc.Packet(payloadLength6, 2, math.MaxUint16, tcpSize), isReset(size6, protocol6)),
	}
}

// fromPortProgram drops the frames for 01:80:c2:00:00:0x. A bridge gives those to the host as
// coming from the port, and so past its own filter.
func fromPortProgram() tc.Program {
	return tc.Compile(tc.Pass, tc.Drop.If(tc.Frame(0, 4, math.MaxUint32, 0x0180c200), tc.Frame(4, 2, 0xfff0, 0)))
}

// fromPTPProgram passes only the sources that xfrm blocks, and what a link needs to find neighbours.
func fromPTPProgram(addrs []netip.Addr, subnets []netip.Prefix) tc.Program {
	var rules []tc.Rule
	for _, addr := range addrs {
		source := model.HostPrefix(addr) // The record of its network may be lost.
		if at := slices.IndexFunc(subnets, func(s netip.Prefix) bool { return s.Contains(addr) }); at >= 0 {
			source = subnets[at]
		}
		rules = append(rules, tc.Pass.If(tc.From(source)))
	}
	const nextHeader, icmpType, neighborSolicit, neighborAdvert = 6, 40, 135, 136
	icmpv6 := slices.Concat(tc.EtherType(unix.ETH_P_IPV6), tc.Packet(nextHeader, 1, math.MaxUint8, unix.IPPROTO_ICMPV6))
	for _, kind := range []uint32{neighborSolicit, neighborAdvert} {
		rules = append(rules, tc.Pass.If(icmpv6, tc.Packet(icmpType, 1, math.MaxUint8, kind)))
	}
	return tc.Compile(tc.Drop, append(rules, tc.Pass.If(tc.EtherType(unix.ETH_P_ARP)))...)
}

// blocksFor returns the xfrm blocks of ptp subnets.
func blocksFor(subnets []netip.Prefix) (blocks []xfrm.Block) {
	for _, subnet := range subnets {
		blocks = append(blocks,
			xfrm.Block{From: subnet, Path: xfrm.Delivered, Bits: tables.FromContainer},
			xfrm.Block{From: subnet, Path: xfrm.Forwarded, Bits: tables.ForwardedBits})
	}
	return blocks
}
