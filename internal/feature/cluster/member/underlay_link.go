package member

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad/local"
	"nomad-bridge-cni/internal/nomad/nomadconfig"
)

// chooseLink returns the link whose addresses the node uses. told is that of cluster.address, if any.
//
// A node that has joined stays where it is, whatever becomes of the default route or of Nomad's
// configuration. Its peers could not follow it to another network.
func (f finder) chooseLink(told netip.Addr) (*model.Link, error) {
	if f.settings.Interface != "" {
		return namedLink(f.settings.Interface)
	}
	known := slices.Concat([]netip.Addr{told}, f.last.Former, []netip.Addr{f.last.Self.LocalEndpoint()})
	for _, addr := range known {
		if own := f.own(addr); own != nil {
			return linkAt(own.Link)
		}
	}
	if f.last.Interface != "" {
		link, err := rtnl.Host.LinkNamed(f.last.Interface)
		if err != nil || f.hasAddr(link) {
			return link, err
		}
	}
	return f.firstLink()
}

// firstLink chooses for a node that has no link to stay on. It takes Nomad's, unless only the default
// route's leads to the nodes that have joined before.
func (f finder) firstLink() (*model.Link, error) {
	nomads, err := f.nomadsLink()
	if err != nil {
		return nil, err
	}
	usual, err := f.defaultLink()
	if nomads == nil {
		return usual, err
	}
	peersUseDefault := err == nil && f.leadsToPeers(usual) && !f.leadsToPeers(nomads)
	if peersUseDefault {
		return usual, nil
	}
	return nomads, nil
}

// nomadsLink returns the link of Nomad's network_interface, or nil if there is none that other machines
// could reach. It fails while that link is not ready, since the default route's may be a public one.
func (f finder) nomadsLink() (*model.Link, error) {
	where := f.locate()
	if err := where.RequireNomad("network_interface"); err != nil {
		return nil, topology.Problemf(topology.HostProblem, "correct that file, or name the link in cluster.interface", "%v", err)
	}
	if where.Nomad.NetworkInterface == "" {
		return nil, nil
	}
	name, err := local.Expand(where.Nomad.NetworkInterface)
	if err != nil {
		return nil, underlayProblem("Nomad's network_interface names no link: %v", err)
	}
	link, err := rtnl.Host.LinkNamed(name)
	switch {
	case err != nil || f.hasAddr(link):
		return link, err
	case link != nil && carriesNothing(link):
		return nil, nil
	}
	return nil, underlayProblem("Nomad's network_interface is %s, which is missing or has no address", name)
}

// defaultLink returns the default route's link, or the lo or dummy that has that route's source address.
func (f finder) defaultLink() (*model.Link, error) {
	uplink, err := hostnet.Uplink()
	if err != nil {
		return nil, err
	}
	if uplink == nil {
		return nil, underlayProblem("the host has no default route")
	}
	for _, family := range model.Families {
		source := f.own(f.sourceOn(uplink, family))
		if source == nil {
			continue
		}
		holder, err := linkAt(source.Link)
		if err != nil || carriesNothing(holder) {
			return holder, err
		}
		if holder.Index == uplink.Index {
			break
		}
	}
	return uplink, nil
}

// carriesNothing reports whether a link only holds addresses, while others carry their packets.
func carriesNothing(link *model.Link) bool {
	return link.Index == rtnl.LoopbackIndex || link.Kind == "dummy"
}

func namedLink(name string) (*model.Link, error) {
	link, err := rtnl.Host.LinkNamed(name)
	if link == nil && err == nil {
		return nil, underlayProblem("the host has no link %s", name)
	}
	return link, err
}

func linkAt(index int) (*model.Link, error) {
	link, err := rtnl.Host.LinkAt(index)
	if link == nil && err == nil {
		return nil, underlayProblem("the link with the node's address has just been deleted")
	}
	return link, err
}

// toldAddr returns the address that cluster.address stands for. It is not valid if there is none.
func (f finder) toldAddr() (netip.Addr, error) {
	const fix = "write an IP address there, or in cluster.address"
	if !f.settings.Advertised {
		return f.settings.Address, nil
	}
	where := f.locate()
	if err := where.RequireNomad("advertise"); err != nil {
		return netip.Addr{}, topology.Problemf(topology.HostProblem, "correct that file", "%v", err)
	}
	for _, setting := range where.Nomad.Advertise.Values() {
		value, err := local.Expand(setting)
		if err != nil {
			return netip.Addr{}, topology.Problemf(topology.HostProblem, fix, "Nomad's advertise block gives no address: %v", err)
		}
		addr := nomadconfig.AdvertisedAddr(value)
		if !addr.IsValid() {
			return addr, topology.Problemf(topology.HostProblem, fix, "Nomad's advertise block has %.60q, which is no IP address", value)
		}
		if addr.IsGlobalUnicast() {
			return addr, nil
		}
	}
	return netip.Addr{}, nil
}
