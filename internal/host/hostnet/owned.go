package hostnet

import (
	"errors"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// UpdateOwned returns what we own once the host matches want, and what we owned before that
// must now be undone: left in place, a gateway would hold the route to a subnet that has
// moved. It changes nothing.
//
// A thing stays owned until it is seen to be gone, so that a crash makes us forget none.
func UpdateOwned(old model.Owned, want model.Links, unrecorded model.Unrecorded) (model.Owned, model.Unused, error) {
	o := ownership{unused: model.Unused{Gateways: map[string][]netip.Prefix{}}, unrecorded: unrecorded}
	o.updateBridges(old.Bridges, want.Bridges)
	o.updateHostLinks(old.HostLinks, want.HostLinks)
	o.updateLocalnet(old.Localnet, want)
	o.updateFiltered(old.Filtered, want.Filtered)
	o.updateUnreachable(old.Unreachable, want.Unreachable)
	return o.Owned, o.unused, o.err
}

// ownership gathers the results of UpdateOwned.
type ownership struct {
	model.Owned
	unused     model.Unused
	unrecorded model.Unrecorded
	err        error
}

func (o *ownership) link(name string) *model.Link {
	link, err := rtnl.Host.LinkNamed(name)
	o.err = errors.Join(o.err, err)
	return link
}

func (o *ownership) ports(link *model.Link) []model.Link {
	ports, err := rtnl.Host.Ports(link.Index)
	o.err = errors.Join(o.err, err)
	return ports
}

func leadsToContainer(port model.Link) bool {
	return port.Kind == "veth" && port.ParentNS != model.NoNSID
}

func findBridge(bridges []model.Bridge, name string) *model.Bridge {
	if i := slices.IndexFunc(bridges, func(b model.Bridge) bool { return b.Name == name }); i >= 0 {
		return &bridges[i]
	}
	return nil
}

func (o *ownership) updateBridges(old, want []model.Bridge) {
	for _, bridge := range want {
		o.keepBridge(bridge, findBridge(old, bridge.Name))
	}
	for _, bridge := range old {
		if findBridge(want, bridge.Name) == nil {
			o.giveUpBridge(bridge)
		}
	}
}

// keepBridge lists what we own of a bridge that is wanted. old is what we owned of it, or nil.
func (o *ownership) keepBridge(want model.Bridge, old *model.Bridge) {
	link := o.link(want.Name)
	ours := link == nil || Ours(link) // We are about to create one that is missing.
	weTurnOnLocalnet := want.Localnet && (ours || !localnetOn(want.Name))
	owned := model.Bridge{Name: want.Name, Gateways: slices.Clone(want.Gateways), Localnet: weTurnOnLocalnet}
	if old != nil && old.Localnet {
		owned.Localnet = true
	}
	if old != nil && link != nil && ours {
		owned.Gateways = append(owned.Gateways, o.giveUpGateways(link, old.Gateways, want.Gateways)...)
	}
	o.Bridges = append(o.Bridges, owned)
}

// giveUpGateways returns the old gateways that a bridge still has although they are not
// wanted. Each is unused once no container is in its subnet.
func (o *ownership) giveUpGateways(bridge *model.Link, old, want []netip.Prefix) (left []netip.Prefix) {
	have, err := rtnl.Host.UsableAddrs(bridge.Index)
	o.err = errors.Join(o.err, err)
	for _, gateway := range old {
		if !slices.Contains(have, gateway) || slices.Contains(want, gateway) {
			continue
		}
		left = append(left, gateway)
		if !o.unrecorded.MayUse(gateway.Masked()) {
			o.unused.Gateways[bridge.Name] = append(o.unused.Gateways[bridge.Name], gateway)
		}
	}
	return left
}

// giveUpBridge deals with a bridge that is no longer wanted, once no container is on it.
func (o *ownership) giveUpBridge(old model.Bridge) {
	link := o.link(old.Name)
	if link == nil || link.Kind != "bridge" {
		return
	}
	ports := o.ports(link)
	switch {
	case slices.ContainsFunc(ports, leadsToContainer):
		o.Occupied = append(o.Occupied, old.Name)
	case Ours(link) && len(ports) == 0:
		o.unused.Links = append(o.unused.Links, old.Name)
	case old.Localnet && localnetOn(old.Name):
		o.unused.Localnet = append(o.unused.Localnet, old.Name)
	default:
		return // There is nothing left to undo.
	}
	o.Bridges = append(o.Bridges, old)
}

func (o *ownership) updateHostLinks(old []string, want []model.HostLink) {
	for _, link := range want {
		o.HostLinks = append(o.HostLinks, link.Name)
	}
	for _, name := range old {
		if !slices.Contains(o.HostLinks, name) && o.link(name) != nil {
			o.HostLinks = append(o.HostLinks, name)
			o.unused.Links = append(o.unused.Links, name)
		}
	}
}

// updateLocalnet lists the links of other programs on which it is we who turn route_localnet on.
func (o *ownership) updateLocalnet(old []string, want model.Links) {
	for _, name := range want.Localnet {
		if slices.Contains(old, name) || !localnetOn(name) {
			o.Localnet = append(o.Localnet, name)
		}
	}
	for _, name := range old {
		if slices.Contains(want.Localnet, name) || !localnetOn(name) {
			continue
		}
		o.Localnet = append(o.Localnet, name)
		if findBridge(want.Bridges, name) == nil {
			o.giveUpLocalnet(name)
		}
	}
}

// giveUpLocalnet has route_localnet turned off on a link, once no container is on it.
func (o *ownership) giveUpLocalnet(name string) {
	link := o.link(name)
	if link == nil {
		return
	}
	if slices.ContainsFunc(o.ports(link), leadsToContainer) {
		o.Occupied = append(o.Occupied, name)
	} else {
		o.unused.Localnet = append(o.unused.Localnet, name)
	}
}

// updateFiltered lists our own filtered bridges, and the others on which it is we who turn
// br_netfilter on.
func (o *ownership) updateFiltered(old, want []string) {
	for _, name := range want {
		link := o.link(name)
		ours := link == nil || Ours(link)
		if ours || slices.Contains(old, name) || !rtnl.CallsNetfilter(name) {
			o.Filtered = append(o.Filtered, name)
		}
	}
	for _, name := range old {
		if !slices.Contains(want, name) && rtnl.CallsNetfilter(name) {
			o.Filtered = append(o.Filtered, name)
			o.unused.Filtered = append(o.unused.Filtered, name)
		}
	}
}

func (o *ownership) updateUnreachable(old, want []netip.Prefix) {
	o.Unreachable = slices.Clone(want)
	for _, subnet := range old {
		if slices.Contains(want, subnet) {
			continue
		}
		have, err := unreachableSubnets()
		o.err = errors.Join(o.err, err)
		if slices.Contains(have, subnet) {
			o.Unreachable = append(o.Unreachable, subnet)
			o.unused.Unreachable = append(o.unused.Unreachable, subnet)
		}
	}
}
