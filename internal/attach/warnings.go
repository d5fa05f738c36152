package attach

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/hostnet"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/rtnl"
	"nomad-bridge-cni/internal/sysctl"
	"nomad-bridge-cni/pkg/portmap"
)

// warnOfPorts names the cure for each mapping that cannot work as configured.
func (e *Engine) warnOfPorts(p *plan, rec *ledger.Record) {
	for _, text := range p.cfg.Warnings {
		e.warn(rec, "%s", text)
	}
	if p.cfg.Ingress == model.IngressPublished {
		for _, l := range p.links {
			if !l.Gateway {
				e.warn(rec, `"ingress": "published" does not cover %s, whose traffic the host does not route; filter it on the LAN`, l.name)
			}
		}
	}
	for _, l := range p.links {
		// ipvlan hands such packets to the parent, while the route back is our link.
		if l.hostLink != nil && l.Mode == "l2" && sysctl.StrictReversePath(l.master) {
			e.warn(rec, "strict rp_filter keeps ipvlan l2 containers from the host's own IPv4 address; run `sysctl -w %s=2`",
				sysctl.IPv4(l.master, "rp_filter"))
		}
	}
	if p.portmap == nil && len(p.request.Mappings) > 0 && rec.DropIn == nil {
		e.warn(rec, `the ports are not mapped; add {"type": "portmap"} to "delegates"`)
	}
	for _, iface := range rec.Interfaces {
		for _, target := range rec.Ports.Targets {
			if l := p.link(iface.Name); l != nil && slices.Contains(iface.Addrs, target) {
				e.warnOfPath(p, rec, l, target.Addr())
			}
		}
	}
	checked := map[netip.Addr]bool{}
	for _, m := range rec.Ports.Mappings {
		if checked[m.HostIP] {
			continue
		}
		checked[m.HostIP] = true
		switch {
		case !slices.ContainsFunc(rec.Ports.Targets, func(t netip.Prefix) bool { return m.Serves(t.Addr()) }):
			e.warn(rec, "%s cannot answer: the container has no address of that family; add such a subnet, or change hostIP", m)
		case m.HostIP == netip.IPv6Loopback():
			e.warn(rec, "%s cannot answer: Linux does not route ::1 off the host; use hostIP 127.0.0.1", m)
		case m.HostIP.IsLoopback() && p.snat() == portmap.SNATNone:
			e.warn(rec, `%s cannot answer without masquerading; remove "snat": false from portmap`, m)
		case m.Specific() && !hostnet.IsLocal(m.HostIP):
			e.warn(rec, "%s will not answer until the host has the address %s; add it, or change hostIP", m, m.HostIP)
		}
	}
}

func (e *Engine) warnOfPath(p *plan, rec *ledger.Record, l *link, target netip.Addr) {
	switch {
	case l.Sibling(l.Type) && l.hostLink == nil:
		e.warn(rec, `mapped ports cannot answer, because the host cannot reach a %s container; add "hostAccess": {} to the %s entry`,
			l.Type, config.PluginName)
	case l.hostLink != nil && p.snat() == portmap.SNATNone:
		e.warn(rec, `mapped ports cannot answer, because replies on %s bypass the host; remove "snat": false from portmap`, l.Type)
	case l.hostLink != nil && len(l.hostLink.Addrs) > 0 && !slices.ContainsFunc(l.hostLink.Addrs, func(a netip.Addr) bool { return a.Is4() == target.Is4() }):
		e.warn(rec, "the host cannot reach %s; add an address of that family to hostAccess.address", target)
	case l.bridge != nil && !l.Gateway && !bridgeReaches(l.Bridge, target):
		e.warn(rec, `mapped ports cannot answer, because %s has no address in the container's subnet; set "isGateway": true`, l.Bridge)
	}
}

func bridgeReaches(name string, target netip.Addr) bool {
	bridge, _ := rtnl.Host.LinkNamed(name)
	if bridge == nil {
		return false
	}
	addrs, _ := rtnl.Host.UsableAddrs(bridge.Index)
	return slices.ContainsFunc(addrs, func(a netip.Prefix) bool { return a.Contains(target) })
}
