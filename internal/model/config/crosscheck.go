package config

import (
	"slices"

	"nomad-bridge-cni/internal/model"
)

// crossCheck finds faults that involve more than one entry or key.
func (n *Network) crossCheck(r Reader) {
	hasInterface := false
	hostAccessApplies := false
	for _, d := range n.Delegates {
		switch {
		case d.Portmap != nil && d.Field != n.Find(TypePortmap).Field:
			r.Failf(d.Field, "is a second portmap entry").Fixf("keep one")
		case d.Portmap != nil && !hasInterface:
			r.Failf(d.Field, "portmap needs an address to forward to").Fixf("move it after the interface plugin")
		case n.HostAccess != nil && d.Link != nil && d.Link.Sibling(d.Type):
			hostAccessApplies = true
			n.checkHostAccess(r, d)
		}
		// For all we know, an unknown plugin makes an interface.
		if d.Link != nil || !d.Stock() {
			hasInterface = true
		}
	}
	switch {
	case !hasInterface:
		r.Failf("delegates", "no entry gives the container an interface").Fixf("add one, such as bridge or macvlan")
	case n.HostAccess != nil && !hostAccessApplies:
		r.Failf("hostAccess", "applies to macvlan and ipvlan links on the host, and this network has none").Fixf("remove the key")
	case n.Masquerade.Key() != "" && !slices.ContainsFunc(n.Delegates, Delegate.MakesVeth):
		r.Failf(n.Masquerade.Key(), "applies to bridge and ptp entries, and this network has none").Fixf("remove the key")
	case n.Ingress == model.IngressPublished && !n.HasGateway():
		r.Failf("ingress", `"published" needs traffic that the host routes`).
			Fixf(`use ptp or a bridge with "isGateway": true, or remove the key`)
	}
}

// checkHostAccess finds why the host could not have a link beside that of a macvlan or ipvlan entry.
func (n *Network) checkHostAccess(r Reader, d Delegate) {
	link := d.Link
	if d.Type == TypeMacvlan && link.Mode != "bridge" {
		r.Failf(d.Field+".mode", `hostAccess needs macvlan mode "bridge", not %q`, link.Mode).Fixf("change the mode or remove hostAccess")
	}
	canLease := link.IPAM.Type != "" && link.IPAM.Type != Static
	if len(n.HostAccess.Addrs) == 0 && !canLease {
		r.Failf("hostAccess", "%s has no IPAM that can lease an address to the host", d.Field).
			Fixf(`set one, as in {"address": "192.0.2.9"}`)
	}
	for _, addr := range n.HostAccess.Addrs {
		if slices.ContainsFunc(link.IPAM.Ranges, func(r model.Range) bool { return r.Gateway == addr }) {
			r.Failf("hostAccess.address", "%s is the subnet's gateway", addr).Fixf("give a free address")
		}
	}
}
