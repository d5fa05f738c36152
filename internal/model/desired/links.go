package desired

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/model"
)

// sharedLinks returns the bridges, host-side links and forwarding switches.
//
// route_localnet is asked for only by a network with IPv4 chains, since those
// hold the rules that guard it.
func sharedLinks(s Snapshot) (links model.Links) {
	var bridges []model.Bridge
	guarded := map[string]bool{}
	for _, n := range s.InForce() {
		links.Forward4, links.Forward6 = links.Forward4 || n.Links.Forward4, links.Forward6 || n.Links.Forward6
		links.DelegateForwards = links.DelegateForwards || n.Links.DelegateForwards
		for _, bridge := range n.Links.Bridges {
			bridge.Localnet = bridge.Localnet && n.Serves(model.IPv4)
			bridges = append(bridges, bridge)
		}
		if n.Serves(model.IPv4) {
			links.Localnet = union(links.Localnet, n.Links.Localnet...)
		}
		for _, link := range n.Links.HostLinks {
			guarded[link.Name] = guarded[link.Name] || n.Serves(model.IPv4)
		}
	}
	links.Bridges = mergeBridges(bridges)
	slices.Sort(links.Localnet)

	// A running container's copy of a host-side link stands in for a lost file.
	var hostLinks []model.HostLink
	for _, l := range s.HostLeases {
		if !l.Releasing {
			hostLinks = append(hostLinks, l.Link)
		}
	}
	var copies []model.HostLink
	for _, rec := range s.In(model.Attached) {
		copies = append(copies, rec.Network.Links.HostLinks...)
	}
	// Copies may differ. Which one counts must not depend on their containers' order.
	slices.SortFunc(copies, func(a, b model.HostLink) int {
		return cmp.Or(cmp.Compare(a.MTU, b.MTU), slices.CompareFunc(a.Addrs, b.Addrs, netip.Addr.Compare))
	})
	hostLinks = append(hostLinks, copies...)
	slices.SortStableFunc(hostLinks, func(a, b model.HostLink) int { return strings.Compare(a.Name, b.Name) })
	for _, link := range slices.CompactFunc(hostLinks, func(a, b model.HostLink) bool { return a.Name == b.Name }) {
		link.Localnet = guarded[link.Name]
		links.HostLinks = append(links.HostLinks, link)
	}
	return links
}

// guards returns those of every network with IPv4. One for every link stands in for the
// rest of its backend's.
func guards(s Snapshot) (all []model.Guard) {
	for _, n := range s.InForce() {
		if !n.Serves(model.IPv4) {
			continue
		}
		if n.Guarded == nil {
			n.Guarded = []model.LinkPattern{model.EveryLink}
		}
		for _, link := range n.Guarded {
			all = union(all, model.Guard{Backend: n.Backend, Link: link})
		}
	}
	slices.SortFunc(all, func(a, b model.Guard) int {
		return cmp.Or(cmp.Compare(a.Backend, b.Backend), cmp.Compare(a.Link, b.Link))
	})
	return slices.DeleteFunc(slices.Clone(all), func(g model.Guard) bool {
		return g.Link != model.EveryLink && slices.Contains(all, model.Guard{Backend: g.Backend, Link: model.EveryLink})
	})
}

// mergeBridges returns for each name a bridge that serves all who describe it.
func mergeBridges(described []model.Bridge) (bridges []model.Bridge) {
	// The least MTU comes first and decides: the host's packets must fit every port.
	slices.SortFunc(described, func(a, b model.Bridge) int {
		return cmp.Or(strings.Compare(a.Name, b.Name), cmp.Compare(a.MTU, b.MTU), strings.Compare(a.MAC, b.MAC))
	})
	for _, b := range described {
		if len(bridges) == 0 || bridges[len(bridges)-1].Name != b.Name {
			bridges = append(bridges, model.Bridge{Name: b.Name, MAC: b.MAC, MTU: b.MTU})
		}
		merged := &bridges[len(bridges)-1]
		merged.Promisc = merged.Promisc || b.Promisc
		merged.VLANFiltering = merged.VLANFiltering || b.VLANFiltering
		merged.Localnet = merged.Localnet || b.Localnet
		merged.Gateways = union(merged.Gateways, b.Gateways...)
		slices.SortFunc(merged.Gateways, netip.Prefix.Compare)
	}
	return bridges
}

func veths(rec *model.Attachment) (all []model.Veth) {
	for _, iface := range rec.Interfaces {
		for _, veth := range iface.Veths {
			veth.Localnet = veth.Localnet && rec.Network.Serves(model.IPv4)
			all = append(all, veth)
		}
	}
	return all
}

func routes(rec *model.Attachment) (all []model.Route) {
	for _, iface := range rec.Interfaces {
		for _, addr := range iface.Addrs {
			if iface.HostLink != "" {
				all = append(all, model.Route{To: addr.Addr(), Link: iface.HostLink})
			}
		}
	}
	return all
}
