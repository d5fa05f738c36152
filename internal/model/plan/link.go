package plan

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"net/netip"
	"slices"
	"strings"
	"time"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/portmap"
)

// How long ADD waits for an address from a router advertisement.
const (
	slaacAsked = 10 * time.Second
	// slaacImplied is for a link without IPAM, which may be meant to have none.
	slaacImplied = 4 * time.Second
)

// Link is the plan for one interface plugin.
type Link struct {
	*config.Delegate
	*config.Link
	// Name is the interface in the container.
	Name   string
	mtu    int
	master string
	// ownMasquerade means that our rule alone serves the entry's ipMasq. Otherwise
	// it stands beside the stock plugin's, which nothing restores after a flush.
	ownMasquerade bool
	bridge        *model.Bridge
	// HostLink is set under hostAccess. It has addresses only if they are configured.
	HostLink *model.HostLink
	// SLAAC is how long to wait for an autoconfigured address; 0 for not at all.
	SLAAC time.Duration
}

func (p *Plan) planLink(d *config.Delegate) *Link {
	l := &Link{Delegate: d, Link: d.Link, Name: cmp.Or(d.IfName, p.Call.IfName), mtu: d.Link.MTU}
	l.ownMasquerade = l.Masquerade && cmp.Or(l.MasqBackend, p.backend) == p.backend
	if key := p.Config.Masquerade.Key(); key != "" && l.Masquerade && !l.ownMasquerade {
		p.fail(config.Faultf(l.Field+".ipMasqBackend", "leaves masquerading to the stock plugin, which does not know %q", key).Fixf("remove it"))
	}
	l.SLAAC = p.slaacWait(l)
	switch d.Type {
	case config.TypeBridge:
		p.planBridge(l)
	case config.TypePTP:
		l.mtu = cmp.Or(l.mtu, p.uplinkMTU(l))
	case config.TypeMacvlan, config.TypeIPvlan, config.TypeVLAN:
		p.planMaster(l)
	}
	return l
}

func (p *Plan) planBridge(l *Link) {
	have, err := p.facts.LinkNamed(l.Bridge)
	p.fail(err)
	if have != nil && have.Kind != "bridge" {
		p.fail(config.Faultf(l.Field+".bridge", "%s exists and is a %s link", l.Bridge, have.Kind).Fixf("choose another name"))
	}
	l.mtu = cmp.Or(l.mtu, p.Config.DefaultMTU)
	foreign := have != nil && have.MAC != p.facts.StableMAC(l.Bridge)
	if foreign && p.Config.MTUFrom == "" {
		// A port with a lower MTU would lower the MTU of the operator's bridge.
		l.mtu = cmp.Or(l.mtu, have.MTU)
	}
	if l.mtu == 0 {
		l.mtu = p.uplinkMTU(l)
	}
	l.bridge = &model.Bridge{
		Name: l.Bridge, MAC: p.facts.StableMAC(l.Bridge), MTU: l.mtu, Promisc: l.Promisc, VLANFiltering: l.VLANFiltering,
		Localnet: p.snat() != portmap.SNATNone && l.VLAN == 0,
	}
	// A bridge that has to be made again gets the MAC that its containers know.
	if foreign {
		l.bridge.MAC = have.MAC
	}
	if stored := p.Stored; stored != nil && (have == nil || foreign) {
		if i := slices.IndexFunc(stored.Links.Bridges, func(b model.Bridge) bool { return b.Name == l.Bridge }); i >= 0 {
			l.bridge.MAC = stored.Links.Bridges[i].MAC
		}
	}
	// On someone else's bridge the gateway is the delegate's to set or refuse.
	if l.Gateway && l.VLAN == 0 && !foreign {
		l.bridge.Gateways = soleGateways(l.IPAM.Ranges)
	}
}

// soleGateways returns the gateway of each family that has just one. Among
// several, only a result tells which is in use.
func soleGateways(ranges model.Ranges) []netip.Prefix {
	var gateways []netip.Prefix
	for _, r := range ranges {
		gateway := netip.PrefixFrom(r.Gateway, r.Subnet.Bits())
		sole := !slices.ContainsFunc(ranges, func(o model.Range) bool {
			return o.Gateway.Is4() == r.Gateway.Is4() && (o.Gateway != r.Gateway || o.Subnet != r.Subnet)
		})
		if sole && !slices.Contains(gateways, gateway) {
			gateways = append(gateways, gateway)
		}
	}
	return gateways
}

func (p *Plan) uplinkMTU(l *Link) int {
	const ethernet, leastIPv6, greatest = 1500, 1280, 65535
	var uplink *model.Link
	var err error
	if p.Config.MTUFrom == "" {
		uplink, err = p.facts.Uplink()
	} else if uplink, err = p.facts.LinkNamed(p.Config.MTUFrom); uplink == nil && err == nil {
		p.fail(config.Faultf("mtuFrom", "this host has no link %q", p.Config.MTUFrom).Fixf("bring it up first, or name another"))
	}
	p.fail(err)
	switch {
	case uplink == nil:
		return ethernet
	case l.IPAM.Has(model.IPv6):
		return min(max(uplink.MTU, leastIPv6), greatest)
	}
	return min(uplink.MTU, greatest)
}

func (p *Plan) planMaster(l *Link) {
	// An ipvlan without a master takes the link of a plugin that runs before it.
	chained := l.Type == config.TypeIPvlan && l.Master == "" && slices.ContainsFunc(p.Config.Delegates, func(d config.Delegate) bool {
		return !d.Stock() && d.Field < l.Field
	})
	if l.InContainer || chained {
		return
	}
	var master *model.Link
	var err error
	if l.master = l.Master; l.Master != "" {
		master, err = p.facts.LinkNamed(l.Master)
	} else if master, err = p.facts.Uplink(); master != nil {
		l.master = master.Name
	}
	p.fail(err)
	switch {
	case master == nil && l.Master == "":
		p.fail(config.Faultf(l.Field+".master", "is not set and the host has no default route").Fixf("name the link to the LAN"))
	case master == nil:
		p.fail(config.Faultf(l.Field+".master", "this host has no link %q", l.Master).Fixf("name one that `ip link` shows"))
	case l.mtu > master.MTU:
		p.fail(config.Faultf(l.Field+".mtu", "%d is above the %d of %s", l.mtu, master.MTU, master.Name).Fixf("lower it, or leave it out"))
	}
	if p.Config.HostAccess == nil || !l.Sibling(l.Type) {
		return
	}
	// The name changes with anything that takes a new link or a new lease.
	sum := sha256.Sum256(config.Marshal([]string{p.Config.Name, l.IfName, l.Type, l.master, l.Mode, string(config.Marshal(p.Config.HostAccess))}))
	l.HostLink = &model.HostLink{Name: model.HostLinkPrefix + hex.EncodeToString(sum[:4]), Kind: l.Type, Parent: l.master, MTU: l.mtu}
	if l.Type == config.TypeIPvlan {
		l.HostLink.Mode = l.Mode
	}
	for _, addr := range p.Config.HostAccess.Addrs {
		elsewhere := slices.ContainsFunc(p.Config.Delegates, func(d config.Delegate) bool { return d.Link != nil && d.Link.IPAM.Covers(addr) })
		if l.IPAM.Covers(addr) || !elsewhere {
			l.HostLink.Addrs = append(l.HostLink.Addrs, addr)
		}
	}
}

// slaacWait says whether the network asks for SLAAC on l: through a tuning entry
// that sets accept_ra or autoconf, or by giving the link no IPAM.
func (p *Plan) slaacWait(l *Link) time.Duration {
	wait := time.Duration(0)
	if l.IPAM.Type == "" && !l.Dormant && (l.Type == config.TypeBridge || l.Type == config.TypeMacvlan ||
		l.Type == config.TypeVLAN || l.Mode == "l2") {
		wait = slaacImplied
	}
	for _, d := range p.Config.Delegates {
		for key, value := range d.Sysctls {
			parts := strings.FieldsFunc(key, func(r rune) bool { return r == '.' || r == '/' })
			if len(parts) != 5 || parts[1] != "ipv6" || parts[2] != "conf" {
				continue
			}
			if parts[3] == "IFNAME" {
				parts[3] = cmp.Or(d.IfName, p.Call.IfName)
			}
			if parts[3] != l.Name && parts[3] != "all" && parts[3] != "default" {
				continue
			}
			switch setting := parts[4]; {
			case setting == "disable_ipv6" && value != "0", (setting == "accept_ra" || setting == "autoconf") && value == "0":
				return 0
			case setting == "accept_ra" || setting == "autoconf":
				wait = slaacAsked
			}
		}
	}
	return wait
}

// Recognizes reports whether a container's link is on l's bridge or master, or for
// ptp is another routed veth.
func (p *Plan) Recognizes(l *Link, other model.Link) bool {
	hostSide, _ := p.facts.LinkAt(other.Parent)
	switch {
	case hostSide == nil:
		return false
	case l.bridge != nil:
		bridge, _ := p.facts.LinkNamed(l.Bridge)
		return other.Kind == "veth" && bridge != nil && hostSide.Master == bridge.Index
	case l.master != "":
		return other.Kind == l.Type && hostSide.Name == l.master
	}
	return l.Type == config.TypePTP && other.Kind == "veth" && hostSide.Master == 0 && strings.HasPrefix(hostSide.Name, "veth")
}

// IsVeth reports whether the link is a veth whose other end is on the host.
func (l *Link) IsVeth() bool { return l.bridge != nil || l.Type == config.TypePTP }

// Recognizable reports whether Adjoins can tell the link from others.
func (l *Link) Recognizable() bool { return l.IsVeth() || l.master != "" }
