package plan

import (
	"cmp"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/portmap"
)

// stockPortmapLimit is the most mappings handed to the stock plugin, which starts
// six processes for each. Beyond it we write the same rules at once.
const stockPortmapLimit = 32

// Mappings returns the host ports that the call is to map.
func (p *Plan) Mappings() []portmap.Mapping {
	if p.portmap == nil {
		return nil
	}
	return p.Request.Mappings
}

// snat returns which clients of mapped ports the configuration wants masqueraded.
func (p *Plan) snat() portmap.SNAT {
	if p.portmap == nil {
		return portmap.SNATNone
	}
	return p.portmap.Portmap.SNAT
}

// ports returns the call's mappings, with the addresses of rec that they lead to.
func (p *Plan) ports(rec *model.Attachment) model.Ports {
	if len(p.Mappings()) == 0 {
		return model.Ports{Backend: rec.Ports.Backend}
	}
	ports := model.Ports{
		Mappings: p.Request.Mappings,
		Targets:  p.targets(rec),
		SNAT:     p.snat(),
		Backend:  p.backend,
		Opaque:   p.opaquePorts(),
		Spared:   p.Spared,
	}
	if ports.Opaque {
		ports.Backend = cmp.Or(p.portmap.Portmap.Backend, model.IPTables)
	} else if p.unmarked() {
		ports.SNAT = portmap.SNATNone
	}
	return ports
}

// targets returns for each family the best address of rec for mapped ports to lead to.
func (p *Plan) targets(rec *model.Attachment) (targets []netip.Prefix) {
	names := p.portInterfaces()
	if p.portmap.IfName == "" {
		names = append(names, rec.Advertise)
	}
	var bestFirst []netip.Prefix
	for _, name := range names {
		if iface := rec.Interface(name); iface != nil {
			bestFirst = append(bestFirst, iface.Addrs...)
		}
	}
	for _, family := range model.Families {
		i := slices.IndexFunc(bestFirst, func(a netip.Prefix) bool { return model.FamilyOf(a.Addr()) == family })
		if i >= 0 {
			targets = append(targets, bestFirst[i])
		}
	}
	return targets
}

// portInterfaces returns the interfaces that mapped ports may lead to, best first. Among equally good
// ones, the advertised interface comes first.
func (p *Plan) portInterfaces() []string {
	if p.portmap != nil && p.portmap.IfName != "" {
		return []string{p.portmap.IfName}
	}
	names := append([]string{p.advertised()}, p.Names()...)
	slices.SortStableFunc(names, func(a, b string) int { return cmp.Compare(reachOf(p.Link(a)), reachOf(p.Link(b))) })
	return names
}

// reach says how likely it is that the host can reach an interface. The likeliest sorts first.
type reach int

const (
	reachable reach = iota
	reachableIfBridgeHasAddr
	unreachable
)

// reachOf gives the benefit of the doubt to an unknown plugin's interface, for which l is nil.
func reachOf(l *Link) reach {
	switch {
	case l == nil || l.reachedByHost():
		return reachable
	case l.Type == config.TypeBridge:
		return reachableIfBridgeHasAddr
	}
	return unreachable
}

// CanSpare reports whether the mappings can leave out single addresses. We have no place
// for that in the table of stock portmap's own nftables backend.
func (p *Plan) CanSpare() bool {
	if p.portmap == nil {
		return false
	}
	inStockTable := p.opaquePorts() && p.portmap.Portmap.Backend == model.NFTables
	return !inStockTable
}

// StockWritesPorts reports whether the stock portmap plugin writes the very rules
// that we would write for the call's mappings.
func (p *Plan) StockWritesPorts() bool {
	switch {
	case p.portmap == nil || !p.hasStep(p.portmap) || p.opaquePorts():
		return false
	case len(p.Request.Mappings) > stockPortmapLimit:
		return false
	case len(p.Spared) > 0:
		return false // it would take the listeners' clients until our exemptions follow
	case p.narrowsAccess:
		return false // it would open the ports before the new limits are in force
	case p.unmarked():
		return true
	}
	// Where the host is not the container's gateway, the plugin would turn route_localnet on for a
	// link that has no guard yet.
	l := p.Link(p.portInterfaces()[0])
	return l != nil && l.Gateway
}

// opaquePorts reports whether only the stock plugin can honour the portmap entry, which must exist.
func (p *Plan) opaquePorts() bool {
	entry := p.portmap.Portmap
	return entry.Opaque || !p.isOwnBackend(entry.Backend)
}

// unmarked reports whether the network's own rules decide the source address of mapped connections,
// in place of stock portmap's packet mark. They do if the mark suits none of its links. Host-side
// links need more than the mark gives. Behind a VLAN's gateway, a marked packet would pass
// br_netfilter and be masqueraded a second time.
func (p *Plan) unmarked() bool {
	markSuits := func(l *Link) bool { return l.HostLink == nil && !l.gatewayOnVLAN() }
	return len(p.Links) > 0 && !slices.ContainsFunc(p.Links, markSuits)
}
