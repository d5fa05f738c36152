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
	for _, n := range s.InForce() {
		links.Forward4 = links.Forward4 || n.Links.Forward4
		links.Forward6 = links.Forward6 || n.Links.Forward6
		links.DelegateForwards = links.DelegateForwards || n.Links.DelegateForwards
		links.Unreachable = model.Union(links.Unreachable, n.Links.Unreachable...)
		for _, bridge := range n.Links.Bridges {
			bridge.Localnet = bridge.Localnet && n.Serves(model.IPv4)
			bridges = append(bridges, bridge)
		}
		if n.Serves(model.IPv4) {
			links.Localnet = model.Union(links.Localnet, n.Links.Localnet...)
		}
	}
	slices.Sort(links.Localnet)
	slices.SortFunc(links.Unreachable, netip.Prefix.Compare)
	links.Bridges = mergeBridges(bridges)
	links.HostLinks = hostLinks(s)
	return links
}

// hostLinks returns the host-side links, sorted by name. If a link's own file is lost, the copy in a
// running container's record takes its place.
func hostLinks(s Snapshot) []model.HostLink {
	var stored, copies []model.HostLink
	for _, l := range s.HostLeases {
		if !l.Releasing {
			stored = append(stored, l.Link)
		}
	}
	for _, rec := range s.In(model.Attached) {
		copies = append(copies, rec.Network.Links.HostLinks...)
	}
	// Copies may differ. Which one counts must not depend on their containers' order.
	slices.SortFunc(copies, func(a, b model.HostLink) int {
		return cmp.Or(cmp.Compare(a.MTU, b.MTU), slices.CompareFunc(a.Addrs, b.Addrs, netip.Addr.Compare))
	})
	// The first of each name stays, and the stored ones come first.
	links := slices.Concat(stored, copies)
	slices.SortStableFunc(links, func(a, b model.HostLink) int { return strings.Compare(a.Name, b.Name) })
	links = slices.CompactFunc(links, func(a, b model.HostLink) bool { return a.Name == b.Name })

	for i := range links {
		links[i].Localnet = slices.ContainsFunc(s.InForce(), func(n model.Network) bool {
			return n.HostLink(links[i].Name) != nil && n.Serves(model.IPv4)
		})
	}
	return links
}

// mergeBridges returns one bridge for each name, which meets the needs of all descriptions of it.
func mergeBridges(described []model.Bridge) (bridges []model.Bridge) {
	// The least MTU comes first and decides: the host's packets must fit every port.
	slices.SortFunc(described, func(a, b model.Bridge) int {
		return cmp.Or(strings.Compare(a.Name, b.Name), cmp.Compare(a.MTU, b.MTU), strings.Compare(a.MAC, b.MAC))
	})
	for _, b := range described {
		firstOfItsName := len(bridges) == 0 || bridges[len(bridges)-1].Name != b.Name
		if firstOfItsName {
			bridges = append(bridges, model.Bridge{Name: b.Name, MAC: b.MAC, MTU: b.MTU})
		}
		merged := &bridges[len(bridges)-1]
		merged.Promisc = merged.Promisc || b.Promisc
		merged.VLANFiltering = merged.VLANFiltering || b.VLANFiltering
		merged.Localnet = merged.Localnet || b.Localnet
		merged.Gateways = model.Union(merged.Gateways, b.Gateways...)
		slices.SortFunc(merged.Gateways, netip.Prefix.Compare)
	}
	return bridges
}

// OwnLinks returns the veths and routes of those of the attachments that are running.
func OwnLinks(records ...*model.Attachment) (links model.Links) {
	for _, rec := range records {
		if rec.Phase == model.Attached {
			links.Veths = append(links.Veths, veths(rec)...)
			links.Routes = append(links.Routes, routes(rec)...)
			links.Routes = append(links.Routes, vethRoutes(rec)...)
		}
	}
	return links
}

func veths(rec *model.Attachment) (all []model.Veth) {
	for _, iface := range rec.Interfaces {
		for _, veth := range iface.Veths {
			veth.Localnet = veth.Localnet && rec.Network.Serves(model.IPv4)
			if iface.IsRouted() {
				veth.Gateways = gatewaysOf(iface, rec.Network)
			}
			all = append(all, veth)
		}
	}
	return all
}

// gatewaysOf returns the host's addresses on a routed veth, as far as the network's pools tell.
func gatewaysOf(iface model.Interface, n model.Network) (gateways []netip.Prefix) {
	for _, pool := range n.Pools {
		for _, r := range pool.Ranges {
			gaveAddr := func(addr netip.Prefix) bool { return r.Contains(addr.Addr()) }
			if pool.Link == "" && slices.ContainsFunc(iface.Addrs, gaveAddr) {
				gateways = model.Union(gateways, model.HostPrefix(r.Gateway))
			}
		}
	}
	return gateways
}

// routes returns the host's routes to a container through host-side links.
func routes(rec *model.Attachment) (all []model.Route) {
	for _, iface := range rec.Interfaces {
		if iface.HostLink == "" {
			continue
		}
		for _, addr := range iface.Addrs {
			all = append(all, model.Route{To: addr.Addr(), Link: iface.HostLink})
		}
	}
	return all
}

// vethRoutes returns those through routed veths. They need no removing, since they go with their link.
func vethRoutes(rec *model.Attachment) (all []model.Route) {
	for _, iface := range rec.Interfaces {
		if !iface.IsRouted() {
			continue
		}
		for _, addr := range iface.Addrs {
			all = append(all, model.Route{To: addr.Addr(), Link: iface.Veths[0].Name})
		}
	}
	return all
}
