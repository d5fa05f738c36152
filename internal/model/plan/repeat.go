package plan

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/result"
)

// Repeat gives a running attachment the access of a repeated ADD, and also its ports if that takes no
// delegate. The rest of it stays as its first ADD made it.
func (p *Plan) Repeat(rec *model.Attachment) {
	rec.Network.Access = p.Network.Access
	rec.Network.RefusePorts = p.Network.RefusePorts
	if !p.canRewritePorts(rec) || slices.Equal(rec.Ports.Mappings, p.Request.Mappings) {
		return
	}
	rec.Ports = p.ports(rec)
	p.describeTargets(rec)
	p.openRoutedVeths(rec)
	p.describeLocalnet(rec)
	p.warn(rec)
}

// canRewritePorts reports whether we can both remove rec's port rules and write the call's.
func (p *Plan) canRewritePorts(rec *model.Attachment) bool {
	if p.portmap == nil || p.portmap.Deferred {
		return false
	}
	return !p.opaquePorts() && !rec.Ports.Opaque && rec.Network.Backend == p.backend
}

// describeTargets gives a subnet of its own to each address that needs one now that ports
// lead to it. It knows no routes, so it takes replies to bypass the host wherever they may.
func (p *Plan) describeTargets(rec *model.Attachment) {
	res, err := result.Decode(rec.Result)
	if err != nil {
		return // the ADD reports it, when it decodes the result to print it
	}
	for _, iface := range rec.Interfaces {
		for _, addr := range iface.Addrs {
			if !slices.Contains(rec.Ports.Targets, addr) || hasSubnetFor(rec, addr.Addr()) {
				continue
			}
			subnet := p.subnet(address{link: p.Link(iface.Name), prefix: addr, gateway: gatewayOf(res, addr)})
			rec.Subnets = append(slices.Clip(rec.Subnets), subnet)
		}
	}
}

func hasSubnetFor(rec *model.Attachment, addr netip.Addr) bool {
	holdsAddr := func(s model.Subnet) bool { return s.Prefix.Contains(addr) }
	return slices.ContainsFunc(rec.Network.Subnets, holdsAddr) || slices.ContainsFunc(rec.Subnets, holdsAddr)
}
