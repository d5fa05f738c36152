package plan

import (
	"cmp"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/portmap"
	"nomad-bridge-cni/pkg/result"
)

// stockPortmapLimit is the most mappings handed to the stock plugin, which starts
// six processes for each. Beyond it we write the same rules at once.
const stockPortmapLimit = 32

// ports returns the call's mappings, with the addresses of rec that they lead to.
func (p *Plan) ports(rec *model.Attachment) model.Ports {
	if len(p.Mappings()) == 0 {
		return model.Ports{Backend: rec.Ports.Backend}
	}
	ports := model.Ports{Mappings: p.Request.Mappings, SNAT: p.snat(), Backend: p.backend, Opaque: p.opaquePorts(), Spared: p.Spared}
	if ports.Opaque {
		ports.Backend = cmp.Or(p.portmap.Portmap.Backend, model.IPTables)
	} else if p.unmarked() {
		ports.SNAT = portmap.SNATNone
	}
	order := p.portOrder()
	if p.portmap.IfName == "" {
		order = append(order, rec.Advertise)
	}
	var candidates []netip.Prefix
	for _, name := range order {
		if iface := rec.Interface(name); iface != nil {
			candidates = append(candidates, iface.Addrs...)
		}
	}
	for _, family := range model.Families {
		if i := slices.IndexFunc(candidates, func(a netip.Prefix) bool { return model.FamilyOf(a.Addr()) == family }); i >= 0 {
			ports.Targets = append(ports.Targets, candidates[i])
		}
	}
	return ports
}

// Mappings returns the host ports that the call is to map.
func (p *Plan) Mappings() []portmap.Mapping {
	if p.portmap == nil {
		return nil
	}
	return p.Request.Mappings
}

// CanSpare reports whether the mappings can leave out single addresses. We have no place
// for that in the table of stock portmap's own nftables backend.
func (p *Plan) CanSpare() bool {
	return p.portmap != nil && (!p.opaquePorts() || p.portmap.Portmap.Backend != model.NFTables)
}

// Repeat gives a running attachment the ports of a repeated ADD, if that takes no
// delegate. The rest of it stays as its first ADD made it.
func (p *Plan) Repeat(rec *model.Attachment) {
	rec.Network.Access, rec.Network.RefusePorts = p.Network.Access, p.Network.RefusePorts
	ours := p.portmap != nil && !p.portmap.Deferred && !p.opaquePorts() && !rec.Ports.Opaque && rec.Network.Backend == p.backend
	if ours && !slices.Equal(rec.Ports.Mappings, p.Request.Mappings) {
		rec.Ports = p.ports(rec)
		p.describeTargets(rec)
		p.describeLocalnet(rec)
		p.warn(rec)
	}
}

// describeTargets gives a subnet of its own to each address that needs one now that ports
// lead to it. It knows no routes, so it takes replies to bypass the host wherever they may.
func (p *Plan) describeTargets(rec *model.Attachment) {
	res, err := result.Decode(rec.Result)
	if err != nil {
		return // the ADD fails with it
	}
	for _, iface := range rec.Interfaces {
		for _, addr := range iface.Addrs {
			holds := func(s model.Subnet) bool { return s.Prefix.Contains(addr.Addr()) }
			if slices.Contains(rec.Ports.Targets, addr) && !slices.ContainsFunc(slices.Concat(rec.Network.Subnets, rec.Subnets), holds) {
				rec.Subnets = append(slices.Clip(rec.Subnets), p.subnet(p.Link(iface.Name), addr, gatewayOf(res, addr), false))
			}
		}
	}
}

// StockWritesPorts reports whether the stock portmap plugin writes the very rules
// that we would write for the call's mappings. Where the host is not the container's
// gateway we write them, since it would turn route_localnet on for a link that has no
// guard yet.
func (p *Plan) StockWritesPorts() bool {
	if p.portmap == nil || p.portmap.Deferred || p.serves(p.portmap) || p.opaquePorts() || len(p.Request.Mappings) > stockPortmapLimit {
		return false
	}
	if len(p.Spared) > 0 {
		return false // it would take the listeners' clients until our exemptions follow
	}
	l := p.Link(p.portOrder()[0])
	return p.unmarked() || (l != nil && l.Gateway)
}

// opaquePorts reports whether only the stock plugin can honour the portmap entry.
func (p *Plan) opaquePorts() bool {
	entry := p.portmap.Portmap
	return entry.Opaque || cmp.Or(entry.Backend, p.backend) != p.backend
}

// portOrder returns the interfaces that mapped ports may lead to, best first.
func (p *Plan) portOrder() []string {
	if p.portmap != nil && p.portmap.IfName != "" {
		return []string{p.portmap.IfName}
	}
	names := append([]string{p.advertised()}, p.Names()...)
	rank := func(name string) int {
		switch l := p.Link(name); {
		case l == nil || l.Gateway || l.HostLink != nil:
			return 0
		case l.Type == config.TypeBridge:
			return 1
		}
		return 2
	}
	slices.SortStableFunc(names, func(a, b string) int { return rank(a) - rank(b) })
	return names
}

// unmarked reports whether the network's own rules decide the source address of
// mapped connections, in place of stock portmap's packet mark. Host-side links need
// more than the mark gives. Behind a VLAN's gateway, a marked packet would pass
// br_netfilter and be masqueraded a second time.
func (p *Plan) unmarked() bool {
	return len(p.Links) > 0 && !slices.ContainsFunc(p.Links, func(l *Link) bool { return l.HostLink == nil && (!l.Gateway || l.VLAN == 0) })
}
