package hostnet

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/linux/sysctl"
	"nomad-bridge-cni/internal/model"
)

// Inventory sorts the host's links for a reset.
type Inventory struct {
	// Occupied names the bridges of ours that containers are on.
	Occupied []string
	// Unused is what to undo if no bridge is occupied.
	Unused model.Unused
	// Kept says which bridges stay, and why.
	Kept []string
	// Router names a link that stays, and whose owner probably relies on forwarding.
	Router string
}

// TakeInventory recognises our links by their MACs and names, so it also finds those that
// owned does not list because their records are lost.
func TakeInventory(owned model.Owned) (inv Inventory, err error) {
	links, err := rtnl.Host.Links()
	for _, link := range links {
		ownedBridge := findBridge(owned.Bridges, link.Name)
		ownedLocalnet := slices.Contains(owned.Localnet, link.Name)
		isHostLink := (link.Kind == "macvlan" || link.Kind == "ipvlan") && strings.HasPrefix(link.Name, model.HostLinkPrefix)
		switch {
		case link.Kind == "bridge" && Ours(&link):
			inv.addBridge(link, links)
		case isHostLink:
			inv.Unused.Links = append(inv.Unused.Links, link.Name)
		case ownedBridge != nil:
			inv.keep(link.Name, "which this plugin did not create", ownedBridge.Localnet || ownedLocalnet)
		case ownedLocalnet:
			inv.Unused.Localnet = append(inv.Unused.Localnet, link.Name)
		}
		if slices.Contains(inv.Unused.Links, link.Name) {
			continue
		}
		if slices.Contains(owned.Filtered, link.Name) {
			inv.Unused.Filtered = append(inv.Unused.Filtered, link.Name)
		}
		if slices.Contains([]string{"bridge", "tun", "wireguard"}, link.Kind) {
			inv.Router = link.Name
		}
	}
	if err != nil {
		return inv, err
	}
	inv.Unused.Unreachable, err = unreachableSubnets()
	return inv, err
}

// addBridge sorts a bridge of ours by its ports, which are among links.
func (inv *Inventory) addBridge(bridge model.Link, links []model.Link) {
	var gateways []string
	foreign := ""
	for _, port := range links {
		if port.Master != bridge.Index {
			continue
		}
		peer := slices.IndexFunc(links, func(l model.Link) bool { return l.Index == port.Parent })
		switch {
		case leadsToContainer(port):
			inv.Occupied = append(inv.Occupied, bridge.Name)
			return
		case port.Kind == "veth" && peer >= 0 && strings.HasPrefix(links[peer].Name, bridge.Name+"."): // a VLAN's gateway
			gateways = append(gateways, links[peer].Name)
		default:
			foreign = port.Name
		}
	}
	inv.Unused.Links = append(inv.Unused.Links, gateways...)
	if foreign != "" {
		inv.keep(bridge.Name, "because someone has made "+foreign+" a port of it", true)
	} else {
		inv.Unused.Links = append(inv.Unused.Links, bridge.Name)
	}
}

func (inv *Inventory) keep(bridge, why string, ourLocalnet bool) {
	inv.Kept = append(inv.Kept, "bridge "+bridge+", "+why)
	if ourLocalnet {
		inv.Unused.Localnet = append(inv.Unused.Localnet, bridge)
	}
}

// SwitchBack is the model.Syncer that undoes changes of sysctls, last first. It leaves those that
// someone has changed again.
type SwitchBack []model.SysctlChange

// Diff implements model.Syncer.
func (b SwitchBack) Diff(context.Context) model.Report { return b.sync(newPass(true)) }

// Apply implements model.Syncer.
func (b SwitchBack) Apply(context.Context) model.Report { return b.sync(newPass(false)) }

func (b SwitchBack) sync(s *pass) model.Report {
	for _, change := range slices.Backward(b) {
		key := sysctl.Key(change.Key)
		if now, _ := key.Get(); now == change.To {
			s.change(model.SysctlDrift, fmt.Sprintf("%s was %s", key, change.From), func() error { return key.Set(change.From) })
		}
	}
	return s.Report
}
