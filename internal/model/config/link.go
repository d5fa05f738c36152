package config

import (
	"encoding/json"
	"strconv"

	"nomad-bridge-cni/internal/model"
)

// Link is the entry of a plugin that gives the container an interface.
type Link struct {
	IPAM IPAM
	// MTU is 0 if the entry leaves it open.
	MTU int
	// Gateway means that the host is the container's router.
	Gateway    bool
	Masquerade bool
	// MasqBackend is empty if the entry leaves it open.
	MasqBackend model.Backend
	// BuiltinVeth is set if the builtin driver is asked for, and implements the entry's keys.
	BuiltinVeth *model.BuiltinVeth

	// These are the keys of a bridge entry.
	Bridge                     string
	Hairpin, Promisc, Isolated bool
	VLAN                       int
	VLANFiltering              bool
	// Dormant means that the container's interface is left down.
	Dormant bool

	// These are the keys of a macvlan, ipvlan or vlan entry. Master is empty for the default route's link.
	Master, Mode string
	InContainer  bool
}

// Sibling reports whether the link is a macvlan or ipvlan child of one of the host's links. The host
// cannot reach such a link through its parent, and needs a sibling of it: see HostAccess.
func (l *Link) Sibling(pluginType string) bool {
	return (pluginType == TypeMacvlan || pluginType == TypeIPvlan) && !l.InContainer
}

// GatewayLink returns the host's link that holds a bridge network's gateway.
func (l *Link) GatewayLink() string {
	if l.VLAN != 0 {
		return l.Bridge + "." + strconv.Itoa(l.VLAN)
	}
	return l.Bridge
}

func readLink(r Reader, d Delegate, n *Network) *Link {
	l := &Link{IPAM: readIPAM(r, d, n)}
	if !d.Stock() {
		return l // we do not know what its other keys mean
	}
	l.MTU = readMTU(r, l.IPAM)
	switch d.Type {
	case TypeBridge:
		l.readBridge(r)
		// A virtual address may lead a container back to itself, and its job has no say in that.
		l.Hairpin = l.Hairpin || (n.Virtual != nil && !l.Promisc)
		l.readIPMasq(r)
	case TypePTP:
		l.Gateway = true
		if l.IPAM.Type == "" {
			r.Failf("ipam", "ptp needs one").Fixf("add host-local or static")
		}
		l.readIPMasq(r)
	case TypeMacvlan:
		l.Mode = Choose(r, "mode", "bridge", "bridge", "private", "vepa", "passthru")
		l.readMaster(r)
	case TypeIPvlan:
		l.Mode = Choose(r, "mode", "l2", "l2", "l3", "l3s")
		l.readMaster(r)
	case TypeVLAN:
		l.readMaster(r)
	}
	return l
}

// The limits of a link's MTU.
const (
	leastMTU     = 68
	LeastIPv6MTU = 1280
	GreatestMTU  = 65535
)

func readMTU(r Reader, ipam IPAM) int {
	least := leastMTU
	if ipam.Has(model.IPv6) {
		least = LeastIPv6MTU
	}
	mtu := Read(r, "mtu", 0)
	if mtu != 0 && (mtu < least || mtu > GreatestMTU) {
		r.Failf("mtu", "%d is out of range", mtu).Fixf("use %d to %d, or leave it out", least, GreatestMTU)
	}
	return mtu
}

func (l *Link) readIPMasq(r Reader) {
	l.Masquerade = Read(r, "ipMasq", false)
	l.MasqBackend = readBackend(r, "ipMasqBackend")
}

func (l *Link) readMaster(r Reader) {
	l.Master = Read(r, "master", "")
	l.InContainer = Read(r, "linkInContainer", false)
}

func (l *Link) readBridge(r Reader) {
	const (
		stockBridge  = "cni0"
		greatestVLAN = 4094
	)
	l.Bridge = ReadLinkName(r, "bridge", stockBridge)
	wantsGateway := Read(r, "isGateway", false)
	if !wantsGateway {
		wantsGateway = Read(r, "isDefaultGateway", false)
	}
	l.Gateway = wantsGateway && l.IPAM.Type != ""
	l.Promisc = Read(r, "promiscMode", false)
	l.Isolated = Read(r, "portIsolation", false)
	l.Dormant = Read(r, "disableContainerInterface", false)

	// A container needs hairpinMode or promiscMode to reach its own host ports.
	l.Hairpin = Read(r, "hairpinMode", !l.Promisc)
	if l.Hairpin && l.Promisc {
		r.Failf("hairpinMode", "cannot be combined with promiscMode").Fixf("keep one")
	}

	l.VLAN = Read(r, "vlan", 0)
	if l.VLAN < 0 || l.VLAN > greatestVLAN {
		r.Failf("vlan", "%d is not a VLAN ID", l.VLAN).Fixf("use 1 to %d", greatestVLAN)
	}
	if l.Gateway && !IsLinkName(l.GatewayLink()) {
		r.Failf("bridge", "the VLAN's gateway link would be %q, over 15 characters", l.GatewayLink()).Fixf("shorten the bridge's name")
	}
	l.VLANFiltering = l.VLAN != 0
	if !l.VLANFiltering {
		trunk := Read[[]json.RawMessage](r, "vlanTrunk", nil)
		l.VLANFiltering = trunk != nil
	}
}
