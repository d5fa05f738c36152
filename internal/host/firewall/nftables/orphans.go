package nftables

import (
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// withOrphanPorts returns the elements of want, and those of have that may serve a container
// without a record, unless a port set has taken their port. It lists the latter in report.
func withOrphanPorts(report *firewall.Findings, have []nft.Element, want firewall.Target) []nft.Element {
	forwards := firewall.Resolve(want.PortSets)
	wanted := portsOf(forwards)
	for socket, to := range portsIn(have) {
		if _, taken := forwards[socket]; taken {
			continue
		}
		orphan := report.KeepOrphan(want, model.HostPrefix(to.Addr()))
		if orphan {
			wanted[socket] = to
			report.OrphanPorts = append(report.OrphanPorts, firewall.StockContainer{
				Addrs:    []netip.Addr{to.Addr()},
				Mappings: []portmap.Mapping{socket.Mapping(to.Port())},
			})
		}
	}
	slices.SortFunc(report.OrphanPorts, func(a, b firewall.StockContainer) int {
		return strings.Compare(a.Mappings[0].String(), b.Mappings[0].String())
	})
	slices.SortFunc(report.Orphans, netip.Prefix.Compare)
	return wanted.elements()
}

// withOrphanRules returns the layout with the kernel's orphans among its rules, each where it is
// now. It lists them in report.
func withOrphanRules(report *firewall.Findings, layout nft.Layout, have nft.KernelTable, want firewall.Target) nft.Layout {
	sameComment := func(a, b nft.Rule) bool { return a.Comment == b.Comment }
	orphan := func(r nft.Rule) bool { return report.KeepOrphanRule(want, model.NFTables, r.Comment) }
	layout.Chains = slices.Clone(layout.Chains)
	for i, c := range layout.Chains {
		var present []nft.Rule
		for _, r := range have.Rules[c.Name] {
			present = append(present, nft.Rule{Comment: r.Comment, Handle: r.Handle})
		}
		layout.Chains[i].Rules = firewall.Interleave(c.Rules, present, sameComment, orphan)
	}
	return layout
}
