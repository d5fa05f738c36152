package hostnet

import (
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
	// Unused is what to undo if there is none.
	Unused model.Unused
	// Kept says which bridges stay, and why.
	Kept []string
	// Router names a link that stays, and whose owner probably relies on forwarding.
	Router string
}

// TakeInventory knows our links by themselves, so it finds those whose records are lost.
func TakeInventory(claims model.Owned) (inv Inventory, err error) {
	links, err := rtnl.Host.Links()
	for _, link := range links {
		claim := findBridge(claims.Bridges, link.Name)
		switch {
		case link.Kind == "bridge" && Ours(&link):
			inv.addBridge(link, links)
		case (link.Kind == "macvlan" || link.Kind == "ipvlan") && strings.HasPrefix(link.Name, model.HostLinkPrefix):
			inv.Unused.Links = append(inv.Unused.Links, link.Name)
		case claim != nil:
			inv.keep(link.Name, "which this plugin did not create", claim.Localnet || slices.Contains(claims.Localnet, link.Name))
		case slices.Contains(claims.Localnet, link.Name):
			inv.Unused.Localnet = append(inv.Unused.Localnet, link.Name)
		}
		if slices.Contains(claims.Filtered, link.Name) && !slices.Contains(inv.Unused.Links, link.Name) {
			inv.Unused.Filtered = append(inv.Unused.Filtered, link.Name)
		}
		if slices.Contains([]string{"bridge", "tun", "wireguard"}, link.Kind) && !slices.Contains(inv.Unused.Links, link.Name) {
			inv.Router = link.Name
		}
	}
	return inv, err
}

func (inv *Inventory) addBridge(bridge model.Link, links []model.Link) {
	var gateways []string
	foreign := ""
	for _, port := range links {
		if port.Master != bridge.Index {
			continue
		}
		peer := slices.IndexFunc(links, func(l model.Link) bool { return l.Index == port.Parent })
		switch {
		case port.Kind == "veth" && port.ParentNS != model.NoNSID:
			inv.Occupied = append(inv.Occupied, bridge.Name)
			return
		case port.Kind == "veth" && peer >= 0 && strings.HasPrefix(links[peer].Name, bridge.Name+"."): // a VLAN's gateway
			gateways = append(gateways, links[peer].Name)
		default:
			foreign = port.Name
		}
	}
	if inv.Unused.Links = append(inv.Unused.Links, gateways...); foreign != "" {
		inv.keep(bridge.Name, "because someone has made "+foreign+" a port of it", true)
	} else {
		inv.Unused.Links = append(inv.Unused.Links, bridge.Name)
	}
}

func (inv *Inventory) keep(bridge, why string, ourLocalnet bool) {
	if inv.Kept = append(inv.Kept, "bridge "+bridge+", "+why); ourLocalnet {
		inv.Unused.Localnet = append(inv.Unused.Localnet, bridge)
	}
}

// SwitchBack undoes changes of sysctls, last first, except those that someone has
// changed again. With dryRun it only says what it would do.
func SwitchBack(switched []model.Switched, dryRun bool) Report {
	s := syncer{Report: Report{Errs: map[string]error{}}, dryRun: dryRun}
	for _, change := range slices.Backward(switched) {
		key := sysctl.Key(change.Key)
		if now, _ := key.Get(); now == change.To {
			s.change(model.SysctlDrift, fmt.Sprintf("%s was %s", key, change.From), func() error { return key.Set(change.From) })
		}
	}
	return s.Report
}
