package attach

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"net/netip"
	"slices"
	"strings"
	"time"

	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/hostnet"
	"nomad-bridge-cni/internal/lease"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/rtnl"
	"nomad-bridge-cni/pkg/portmap"
)

// How long ADD waits for an address from a router advertisement.
const (
	slaacAsked = 10 * time.Second
	// slaacImplied is for a link without IPAM, which may be meant to have none.
	slaacImplied = 4 * time.Second
)

// link is the plan for one interface plugin.
type link struct {
	*config.Delegate
	*config.Link
	// name is the interface in the container.
	name   string
	mtu    int
	master string
	// ownMasquerade means that our rule alone serves the entry's ipMasq. Otherwise
	// it stands beside the stock plugin's, which nothing restores after a flush.
	ownMasquerade bool
	bridge        *model.Bridge
	hostLink      *model.HostLink
	// slaac is how long to wait for an autoconfigured address; 0 for not at all.
	slaac time.Duration
}

func (l *link) leaseDir() lease.Dir { return lease.Dir(l.IPAM.LeaseDir) }

func (p *plan) planLink(d *config.Delegate, stored *ledger.Network) *link {
	l := &link{Delegate: d, Link: d.Link, name: cmp.Or(d.IfName, p.call.IfName), mtu: d.Link.MTU}
	l.ownMasquerade = l.Masquerade && cmp.Or(l.MasqBackend, p.backend) == p.backend
	l.slaac = p.slaacWait(l)
	switch d.Type {
	case config.TypeBridge:
		p.planBridge(l, stored)
	case config.TypePTP:
		l.mtu = cmp.Or(l.mtu, p.uplinkMTU(l))
	case config.TypeMacvlan, config.TypeIPvlan, config.TypeVLAN:
		p.planMaster(l)
	}
	return l
}

func (p *plan) planBridge(l *link, stored *ledger.Network) {
	have, err := rtnl.Host.LinkNamed(l.Bridge)
	p.fail(err)
	if have != nil && have.Kind != "bridge" {
		p.fail(config.Faultf(l.Field+".bridge", "%s exists and is a %s link", l.Bridge, have.Kind).Fixf("choose another name"))
	}
	foreign := have != nil && !hostnet.Ours(have)
	if foreign && p.cfg.MTUFrom == "" {
		// A port with a lower MTU would lower the MTU of the operator's bridge.
		l.mtu = cmp.Or(l.mtu, have.MTU)
	}
	if l.mtu == 0 {
		l.mtu = p.uplinkMTU(l)
	}
	l.bridge = &model.Bridge{
		Name: l.Bridge, MAC: hostnet.StableMAC(l.Bridge), MTU: l.mtu, Promisc: l.Promisc, VLANFiltering: l.VLANFiltering,
		Localnet: p.snat() != portmap.SNATNone && l.VLAN == 0,
	}
	// A bridge that has to be made again gets the MAC that its containers know.
	if foreign {
		l.bridge.MAC = have.MAC
	}
	if stored != nil && (have == nil || foreign) {
		if i := slices.IndexFunc(stored.Host.Bridges, func(b model.Bridge) bool { return b.Name == l.Bridge }); i >= 0 {
			l.bridge.MAC = stored.Host.Bridges[i].MAC
		}
	}
	// On someone else's bridge the gateway is the delegate's to set or refuse.
	if l.Gateway && l.VLAN == 0 && !foreign {
		l.bridge.Gateways = soleGateways(l.IPAM.Ranges)
	}
}

// soleGateways returns the gateway of each family that has just one. Among
// several, only a result tells which is in use.
func soleGateways(ranges []model.Range) []netip.Prefix {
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

func (p *plan) uplinkMTU(l *link) int {
	const ethernet, leastIPv6, greatest = 1500, 1280, 65535
	var uplink *model.Link
	var err error
	if p.cfg.MTUFrom == "" {
		uplink, err = hostnet.Uplink()
	} else if uplink, err = rtnl.Host.LinkNamed(p.cfg.MTUFrom); uplink == nil {
		field := "mtuFrom"
		if p.cfg.Stepwise {
			field = config.DropInFile + ": " + field
		}
		p.fail(config.Faultf(field, "this host has no link %q", p.cfg.MTUFrom).Fixf("bring it up first, or name another"))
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

func (p *plan) planMaster(l *link) {
	// An ipvlan without a master takes the link of a plugin that runs before it.
	chained := l.Type == config.TypeIPvlan && l.Master == "" && slices.ContainsFunc(p.cfg.Delegates, func(d config.Delegate) bool {
		return !d.Stock() && d.Field < l.Field
	})
	if l.InContainer || chained {
		return
	}
	var master *model.Link
	var err error
	if l.master = l.Master; l.Master != "" {
		master, err = rtnl.Host.LinkNamed(l.Master)
	} else if master, err = hostnet.Uplink(); master != nil {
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
	if p.cfg.HostAccess == nil || !l.Sibling(l.Type) {
		return
	}
	// The name changes with anything that takes a new link or a new lease.
	sum := sha256.Sum256(config.Marshal([]string{p.cfg.Name, l.IfName, l.Type, l.master, l.Mode, string(config.Marshal(p.cfg.HostAccess))}))
	l.hostLink = &model.HostLink{Name: "nbh-" + hex.EncodeToString(sum[:4]), Kind: l.Type, Parent: l.master, MTU: l.mtu}
	if l.Type == config.TypeIPvlan {
		l.hostLink.Mode = l.Mode
	}
	for _, addr := range p.cfg.HostAccess.Addrs {
		elsewhere := slices.ContainsFunc(p.cfg.Delegates, func(d config.Delegate) bool { return d.Link != nil && d.Link.IPAM.Covers(addr) })
		if l.IPAM.Covers(addr) || !elsewhere {
			l.hostLink.Addrs = append(l.hostLink.Addrs, addr)
		}
	}
}

// slaacWait says whether the network asks for SLAAC on l: through a tuning entry
// that sets accept_ra or autoconf, or by giving the link no IPAM.
func (p *plan) slaacWait(l *link) time.Duration {
	wait := time.Duration(0)
	if l.IPAM.Type == "" && !l.Dormant && (l.Type == config.TypeBridge || l.Type == config.TypeMacvlan ||
		l.Type == config.TypeVLAN || l.Mode == "l2") {
		wait = slaacImplied
	}
	for _, d := range p.cfg.Delegates {
		for key, value := range d.Sysctls {
			parts := strings.FieldsFunc(key, func(r rune) bool { return r == '.' || r == '/' })
			if len(parts) != 5 || parts[1] != "ipv6" || parts[2] != "conf" {
				continue
			}
			if parts[3] == "IFNAME" {
				parts[3] = cmp.Or(d.IfName, p.call.IfName)
			}
			if parts[3] != l.name && parts[3] != "all" && parts[3] != "default" {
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

// adjoins reports whether a container's link is on l's bridge or master, or for
// ptp is another routed veth.
func (l *link) adjoins(other model.Link) bool {
	hostSide, _ := rtnl.Host.LinkAt(other.Parent)
	switch {
	case hostSide == nil:
		return false
	case l.bridge != nil:
		bridge, _ := rtnl.Host.LinkNamed(l.Bridge)
		return other.Kind == "veth" && bridge != nil && hostSide.Master == bridge.Index
	case l.master != "":
		return other.Kind == l.Type && hostSide.Name == l.master
	}
	return l.Type == config.TypePTP && other.Kind == "veth" && hostSide.Master == 0 && strings.HasPrefix(hostSide.Name, "veth")
}

// ignoresRouters reports whether a router advertisement on l can only come from
// another container.
func (l *link) ignoresRouters() bool {
	return l.Type == config.TypeBridge && l.Gateway && l.slaac == 0
}
