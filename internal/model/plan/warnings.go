package plan

import (
	"maps"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/portmap"
)

// warn adds to rec a warning, with its fix, for everything that cannot work as configured.
func (p *Plan) warn(rec *model.Attachment) {
	for _, text := range slices.Concat(p.Config.Warnings, p.Warnings) {
		rec.Warnf("%s", text)
	}
	p.warnOfUnroutedLinks(rec)
	p.warnOfReversePath(rec)
	p.warnOfIgnoredCapabilities(rec)
	p.warnOfFixedAddrs(rec)
	p.warnOfTargets(rec)
	p.warnOfHostIPs(rec)
}

func (p *Plan) warnOfUnroutedLinks(rec *model.Attachment) {
	if p.Config.Ingress != model.IngressPublished {
		return
	}
	for _, l := range p.Links {
		if !l.Gateway {
			rec.Warnf(`"ingress": "published" does not cover %s, whose traffic the host does not route; filter it on the LAN`, l.Name)
		}
	}
}

func (p *Plan) warnOfReversePath(rec *model.Attachment) {
	for _, l := range p.Links {
		// ipvlan hands packets for the host's own address to the parent, while the route back is our link.
		if l.HostLink != nil && l.Mode == "l2" && p.facts.StrictReversePath(l.master) {
			rec.Warnf("strict rp_filter keeps ipvlan l2 containers from the host's own IPv4 address; "+
				"run `sysctl -w net/ipv4/conf/%s/rp_filter=2`", l.master)
		}
	}
}

// warnOfIgnoredCapabilities names what the runtime has sent and no delegate takes.
func (p *Plan) warnOfIgnoredCapabilities(rec *model.Attachment) {
	cfg := p.Config
	if p.portmap == nil && len(p.Request.Mappings) > 0 && !cfg.AnyDelegateDeclares(config.CapPortMappings) {
		rec.Warnf(`the ports are not mapped; add {"type": "portmap"} to "delegates"`)
	}
	if cfg.AttachmentNote != nil {
		return // a caller that puts the configuration together itself sends each entry its own runtimeConfig
	}
	for _, capability := range slices.Sorted(maps.Keys(cfg.Runtime)) {
		weTakeIt := strings.EqualFold(capability, config.CapPortMappings) || strings.EqualFold(capability, config.CapIPs)
		if !weTakeIt && cfg.Runtime.Has(capability) && !cfg.AnyDelegateDeclares(capability) {
			rec.Warnf(`runtimeConfig.%.60s is ignored; declare it under "capabilities" in the delegate that is to get it`, capability)
		}
	}
}

// warnOfFixedAddrs names what has gone wrong for a container that asks for fixed addresses.
func (p *Plan) warnOfFixedAddrs(rec *model.Attachment) {
	if len(p.Request.Addrs) == 0 {
		return
	}
	for _, addr := range p.Request.Addrs {
		if !rec.Has(addr) {
			rec.Warnf("the container was to have %s, but its IPAM plugin has not given it that; "+
				"use one that takes fixed addresses, such as host-local", addr)
		}
	}
	declaresOnlyIPs := maps.Equal(p.Config.Capabilities, map[string]bool{config.CapIPs: true})
	if declaresOnlyIPs && p.portmap != nil && len(p.Request.Mappings) == 0 {
		rec.Warnf("no ports were sent, as happens under podman with a fixed address; "+
			`give the %s entry "capabilities": {"portMappings": true, "ips": true}`, config.PluginName)
	}
}

// warnOfTargets names the addresses that mapped ports lead to and the host cannot reach.
func (p *Plan) warnOfTargets(rec *model.Attachment) {
	for _, iface := range rec.Interfaces {
		l := p.Link(iface.Name)
		if l == nil {
			continue
		}
		for _, target := range rec.Ports.Targets {
			if slices.Contains(iface.Addrs, target) {
				p.warnOfTarget(rec, l, target.Addr())
			}
		}
	}
}

func (p *Plan) warnOfTarget(rec *model.Attachment, l *Link, target netip.Addr) {
	hasHostLink := l.HostLink != nil
	hasFixedHostAddrs := hasHostLink && len(l.HostLink.Addrs) > 0
	switch {
	case !hasHostLink && l.Sibling(l.Type):
		rec.Warnf(`mapped ports cannot answer, because the host cannot reach a %s container; add "hostAccess": {} to the %s entry`,
			l.Type, config.PluginName)
	case hasHostLink && p.snat() == portmap.SNATNone:
		rec.Warnf(`mapped ports cannot answer, because replies on %s bypass the host; remove "snat": false from portmap`, l.Type)
	case hasFixedHostAddrs && !hasFamilyOf(l.HostLink.Addrs, target):
		rec.Warnf("the host cannot reach %s; add an address of that family to hostAccess.address", target)
	case l.bridge != nil && !l.Gateway && !p.bridgeReaches(l.Bridge, target):
		rec.Warnf(`mapped ports cannot answer, because %s has no address in the container's subnet; set "isGateway": true`, l.Bridge)
	}
}

func (p *Plan) bridgeReaches(name string, target netip.Addr) bool {
	bridge, _ := p.facts.LinkNamed(name)
	if bridge == nil {
		return false
	}
	addrs, _ := p.facts.UsableAddrs(bridge.Index)
	return slices.ContainsFunc(addrs, func(a netip.Prefix) bool { return a.Contains(target) })
}

// warnOfHostIPs names the host addresses on which mappings cannot answer, each with its first mapping.
func (p *Plan) warnOfHostIPs(rec *model.Attachment) {
	checked := map[netip.Addr]bool{}
	for _, m := range rec.Ports.Mappings {
		if checked[m.HostIP] {
			continue
		}
		checked[m.HostIP] = true
		hasTarget := slices.ContainsFunc(rec.Ports.Targets, func(t netip.Prefix) bool { return m.Serves(t.Addr()) })
		switch {
		case !hasTarget:
			rec.Warnf("%s cannot answer: the container has no address of that family; add such a subnet, or change hostIP", m)
		case m.HostIP == netip.IPv6Loopback():
			rec.Warnf("%s cannot answer: Linux does not route ::1 off the host; use hostIP 127.0.0.1", m)
		case m.HostIP.IsLoopback() && p.snat() == portmap.SNATNone:
			rec.Warnf(`%s cannot answer without masquerading; remove "snat": false from portmap`, m)
		case m.Specific() && !p.facts.IsLocal(m.HostIP):
			rec.Warnf("%s will not answer until the host has the address %s; add it, or change hostIP", m, m.HostIP)
		}
	}
}
