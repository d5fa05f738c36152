package plan

import (
	"net/netip"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// Intent returns the record of an ADD that is about to begin. prefer holds
// addresses to ask IPAM for.
func (p *Plan) Intent(sandbox model.Sandbox, prefer []netip.Addr) *model.Attachment {
	rec := &model.Attachment{
		ContainerID: p.Call.ContainerID,
		IfName:      p.Call.IfName,
		Job:         p.Call.Args.Job(),
		Sandbox:     sandbox,
		Network:     p.Network,
		Phase:       model.Adding,
		CNIVersion:  p.Config.CNIVersion,
		Path:        p.Call.Path,
		Tag:         model.NewTag(),
		Steps:       p.Steps(prefer),
		StockRules:  p.stockFirewall,
		Note:        p.Config.AttachmentNote,
	}
	for _, name := range p.Names() {
		l := p.Link(name)
		if l == nil {
			rec.Interfaces = append(rec.Interfaces, interfaceNamed(name))
			continue
		}
		rec.Interfaces = append(rec.Interfaces, p.intendedInterface(l, prefer))
		if l.stockMasquerades() {
			rec.StockRules = true
		}
	}
	rec.Ports = p.ports(rec)
	return rec
}

// interfaceNamed describes an interface of which we know only the name.
func interfaceNamed(name string) model.Interface {
	return model.Interface{LinkID: model.LinkID{Name: name}}
}

func (p *Plan) intendedInterface(l *Link, prefer []netip.Addr) model.Interface {
	iface := interfaceNamed(l.Name)
	iface.IPAM = l.IPAM.Type
	iface.LeaseDir = l.IPAM.LeaseDir
	iface.Dormant = l.Dormant
	iface.IgnoreRouters = l.Type == config.TypeBridge && l.Gateway && l.SLAAC == 0
	iface.Builtin, _ = p.builtinVeth(l, prefer) // any error is the plan's Fault
	if l.HostLink != nil {
		iface.HostLink = l.HostLink.Name
	}
	return iface
}
