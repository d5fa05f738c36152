package plan

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"net/netip"
	"slices"
	"time"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/portmap"
)

// Link is the plan for one interface plugin.
type Link struct {
	*config.Delegate
	*config.Link
	// Name is the interface in the container.
	Name string
	// HostLink is set under hostAccess. It has addresses only if they are configured.
	HostLink *model.HostLink
	// SLAAC is how long to wait for an autoconfigured address. If it is 0, none is expected.
	SLAAC time.Duration

	// mtu and master are the entry's, or what the host's facts give if it leaves them open.
	mtu    int
	master string
	// bridge is set for a bridge entry.
	bridge *model.Bridge
	// ownMasquerade means that our rule alone serves the entry's ipMasq. Otherwise
	// it stands beside the stock plugin's, which nothing restores after a flush.
	ownMasquerade bool
}

func (l *Link) usesHostLocal() bool { return l.IPAM.Type == config.HostLocal }

// stockMasquerades reports whether the link's stock plugin writes masquerade rules of its own.
func (l *Link) stockMasquerades() bool { return l.Masquerade && !l.ownMasquerade }

func (p *Plan) planLink(d *config.Delegate) *Link {
	l := &Link{
		Delegate:      d,
		Link:          d.Link,
		Name:          p.ifNameOf(d),
		mtu:           d.Link.MTU,
		ownMasquerade: d.Link.Masquerade && p.isOwnBackend(d.Link.MasqBackend),
	}
	if key := p.Config.Masquerade.Key(); key != "" && l.stockMasquerades() {
		p.fail(config.Faultf(l.Field+".ipMasqBackend", "leaves masquerading to the stock plugin, which does not know %q", key).
			Fixf("remove it"))
	}
	l.SLAAC = p.slaacWait(l)
	switch d.Type {
	case config.TypeBridge:
		p.planBridge(l)
	case config.TypePTP:
		l.mtu = cmp.Or(l.mtu, p.Config.DefaultMTU, p.uplinkMTU(l))
	case config.TypeMacvlan, config.TypeIPvlan, config.TypeVLAN:
		p.planMaster(l)
	}
	return l
}

func (p *Plan) planBridge(l *Link) {
	existing, err := p.facts.LinkNamed(l.Bridge)
	p.fail(err)
	if existing != nil && existing.Kind != "bridge" {
		p.fail(config.Faultf(l.Field+".bridge", "%s exists and is a %s link", l.Bridge, existing.Kind).Fixf("choose another name"))
	}
	// A foreign bridge is one that someone else has created.
	foreign := existing != nil && existing.MAC != p.facts.StableMAC(l.Bridge)

	l.mtu = cmp.Or(l.mtu, p.Config.DefaultMTU)
	if foreign && p.Config.MTUFrom == "" {
		// A port with a lower MTU would lower the MTU of the operator's bridge.
		l.mtu = cmp.Or(l.mtu, existing.MTU)
	}
	if l.mtu == 0 {
		l.mtu = p.uplinkMTU(l)
	}
	l.bridge = &model.Bridge{
		Name:          l.Bridge,
		MAC:           p.bridgeMAC(l.Bridge, existing),
		MTU:           l.mtu,
		Promisc:       l.Promisc,
		VLANFiltering: l.VLANFiltering,
		Localnet:      p.snat() != portmap.SNATNone && l.VLAN == 0,
	}
	// On a foreign bridge the gateway is the delegate's to set or refuse.
	if l.gatewayOnBridge() && !foreign {
		l.bridge.Gateways = soleGateways(l.IPAM.Ranges)
	}
}

// gatewayOnBridge reports whether the bridge itself holds the gateway.
func (l *Link) gatewayOnBridge() bool { return l.bridge != nil && l.Gateway && l.VLAN == 0 }

// gatewayOnVLAN reports whether a veth on the bridge holds the gateway of a VLAN.
func (l *Link) gatewayOnVLAN() bool { return l.Gateway && l.VLAN != 0 }

// bridgeMAC returns the MAC that a bridge gets if it has to be made, now or after it is lost. That is
// the one which its containers know already, if there is one. existing may be nil.
func (p *Plan) bridgeMAC(name string, existing *model.Link) string {
	ours := p.facts.StableMAC(name)
	if existing != nil && existing.MAC == ours {
		return ours
	}
	if p.Stored != nil {
		for _, stored := range p.Stored.Links.Bridges {
			if stored.Name == name {
				return stored.MAC
			}
		}
	}
	if existing != nil {
		return existing.MAC
	}
	return ours
}

// soleGateways returns the gateway of each family that has just one. Among
// several, only a result tells which is in use.
func soleGateways(ranges model.Ranges) (gateways []netip.Prefix) {
	for _, r := range ranges {
		hasOtherGateway := func(o model.Range) bool {
			sameFamily := o.Gateway.Is4() == r.Gateway.Is4()
			return sameFamily && (o.Gateway != r.Gateway || o.Subnet != r.Subnet)
		}
		if !slices.ContainsFunc(ranges, hasOtherGateway) {
			gateways = model.Union(gateways, netip.PrefixFrom(r.Gateway, r.Subnet.Bits()))
		}
	}
	return gateways
}

// uplinkMTU returns the MTU that a link takes from the host.
func (p *Plan) uplinkMTU(l *Link) int {
	const ethernetMTU = 1500
	source := p.mtuSource()
	if source == nil {
		return ethernetMTU
	}
	mtu := min(source.MTU, config.GreatestMTU)
	if l.IPAM.Has(model.IPv6) {
		return max(mtu, config.LeastIPv6MTU)
	}
	return mtu
}

// mtuSource returns the link that mtuFrom names, or else that of the default route. It may be nil.
func (p *Plan) mtuSource() *model.Link {
	name := p.Config.MTUFrom
	link, err := p.linkOrUplink(name)
	p.fail(err)
	if link == nil && name != "" {
		p.fail(config.Faultf("mtuFrom", "this host has no link %q", name).Fixf("bring it up first, or name another"))
	}
	return link
}

// linkOrUplink returns the host's link of that name, or that of the default route if name is empty.
func (p *Plan) linkOrUplink(name string) (*model.Link, error) {
	if name == "" {
		return p.facts.Uplink()
	}
	return p.facts.LinkNamed(name)
}

// planMaster finds the host's link on which a macvlan, ipvlan or vlan link is made.
func (p *Plan) planMaster(l *Link) {
	if l.InContainer || p.takesEarlierLink(l) {
		return
	}
	master, err := p.linkOrUplink(l.Master)
	p.fail(err)
	l.master = l.Master
	if l.master == "" && master != nil {
		l.master = master.Name
	}
	switch {
	case master == nil && l.Master == "":
		p.fail(config.Faultf(l.Field+".master", "is not set and the host has no default route").Fixf("name the link to the LAN"))
	case master == nil:
		p.fail(config.Faultf(l.Field+".master", "this host has no link %q", l.Master).Fixf("name one that `ip link` shows"))
	case l.mtu > master.MTU:
		p.fail(config.Faultf(l.Field+".mtu", "%d is above the %d of %s", l.mtu, master.MTU, master.Name).Fixf("lower it, or leave it out"))
	}
	if p.Config.HostAccess != nil && l.Sibling(l.Type) {
		l.HostLink = p.planHostLink(l)
	}
}

// takesEarlierLink reports whether l is an ipvlan without a master, which takes the link of an
// unknown plugin that runs before it.
func (p *Plan) takesEarlierLink(l *Link) bool {
	if l.Type != config.TypeIPvlan || l.Master != "" {
		return false
	}
	own := slices.IndexFunc(p.Config.Delegates, func(d config.Delegate) bool { return d.Field == l.Field })
	return slices.ContainsFunc(p.Config.Delegates[:own], func(d config.Delegate) bool { return !d.Stock() })
}

func (p *Plan) planHostLink(l *Link) *model.HostLink {
	hostLink := &model.HostLink{Name: p.hostLinkName(l), Kind: l.Type, Parent: l.master, MTU: l.mtu}
	if l.Type == config.TypeIPvlan {
		hostLink.Mode = l.Mode
	}
	// An address goes to the link whose subnet holds it. If none does, it goes to each.
	for _, addr := range p.Config.HostAccess.Addrs {
		holdsAddr := func(d config.Delegate) bool { return d.Link != nil && d.Link.IPAM.Covers(addr) }
		if l.IPAM.Covers(addr) || !slices.ContainsFunc(p.Config.Delegates, holdsAddr) {
			hostLink.Addrs = append(hostLink.Addrs, addr)
		}
	}
	return hostLink
}

// hostLinkName returns a name that changes with anything that takes a new link or a new lease.
// Running hosts have links of these names, so what is hashed must stay as it is.
func (p *Plan) hostLinkName(l *Link) string {
	hostAccess := string(config.Marshal(p.Config.HostAccess))
	identity := []string{p.Config.Name, l.IfName, l.Type, l.master, l.Mode, hostAccess}
	sum := sha256.Sum256(config.Marshal(identity))
	return model.HostLinkPrefix + hex.EncodeToString(sum[:4])
}

// Recognizable reports whether Recognizes can tell the link from others.
func (l *Link) Recognizable() bool { return l.MakesVeth() || l.master != "" }

// Recognizes reports whether a link in a container is one that l's entry could have made: it is on
// l's bridge or master, or for ptp it is a routed veth.
func (p *Plan) Recognizes(l *Link, found model.Link) bool {
	hostSide, _ := p.facts.LinkAt(found.Parent)
	switch {
	case hostSide == nil:
		return false
	case l.bridge != nil:
		bridge, _ := p.facts.LinkNamed(l.Bridge)
		return found.Kind == "veth" && bridge != nil && hostSide.Master == bridge.Index
	case l.master != "":
		return found.Kind == l.Type && hostSide.Name == l.master
	case l.Type == config.TypePTP:
		return found.Kind == "veth" && hostSide.Master == 0 && model.PTPLinks.Matches(hostSide.Name)
	}
	return false
}
