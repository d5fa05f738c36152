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

	// For bridge.
	Bridge                     string
	Hairpin, Promisc, Isolated bool
	VLAN                       int
	VLANFiltering              bool
	// Dormant means that the container's interface is left down.
	Dormant bool
	// Port is set if the builtin driver is asked for, and implements the entry's keys.
	Port *model.BridgePort

	// For macvlan, ipvlan and vlan. Master is empty for the default route's link.
	Master, Mode string
	InContainer  bool
}

// Sibling reports whether the link shares a parent on the host, which cannot
// reach it.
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
		return l // its other keys mean whatever it says
	}
	const leastMTU, leastMTU6, greatestMTU = 68, 1280, 65535
	least := leastMTU
	if l.IPAM.Has(model.IPv6) {
		least = leastMTU6
	}
	if l.MTU = Read(r, "mtu", 0); l.MTU != 0 && (l.MTU < least || l.MTU > greatestMTU) {
		r.Failf("mtu", "%d is out of range", l.MTU).Fixf("use %d to %d, or leave it out", least, greatestMTU)
	}
	switch d.Type {
	case TypeBridge:
		l.readBridge(r)
	case TypePTP:
		l.Gateway = true
		if l.IPAM.Type == "" {
			r.Failf("ipam", "ptp needs one").Fixf("add host-local or static")
		}
	case TypeMacvlan:
		l.Mode = Choose(r, "mode", "bridge", "bridge", "private", "vepa", "passthru")
	case TypeIPvlan:
		l.Mode = Choose(r, "mode", "l2", "l2", "l3", "l3s")
	}
	switch d.Type {
	case TypeBridge, TypePTP:
		l.Masquerade, l.MasqBackend = Read(r, "ipMasq", false), readBackend(r, "ipMasqBackend")
	case TypeMacvlan, TypeIPvlan, TypeVLAN:
		l.Master, l.InContainer = Read(r, "master", ""), Read(r, "linkInContainer", false)
	}
	return l
}

func (l *Link) readBridge(r Reader) {
	const stockBridge, greatestVLAN = "cni0", 4094
	l.Bridge = ReadLinkName(r, "bridge", stockBridge)
	l.Gateway = (Read(r, "isGateway", false) || Read(r, "isDefaultGateway", false)) && l.IPAM.Type != ""
	l.Promisc = Read(r, "promiscMode", false)
	l.Isolated = Read(r, "portIsolation", false)
	l.Dormant = Read(r, "disableContainerInterface", false)
	// Hairpin lets a container reach its own host ports; so does promiscMode.
	if l.Hairpin = Read(r, "hairpinMode", !l.Promisc); l.Hairpin && l.Promisc {
		r.Failf("hairpinMode", "cannot be combined with promiscMode").Fixf("keep one")
	}
	if l.VLAN = Read(r, "vlan", 0); l.VLAN < 0 || l.VLAN > greatestVLAN {
		r.Failf("vlan", "%d is not a VLAN ID", l.VLAN).Fixf("use 1 to %d", greatestVLAN)
	}
	if l.Gateway && !IsLinkName(l.GatewayLink()) {
		r.Failf("bridge", "the VLAN's gateway link would be %q, over 15 characters", l.GatewayLink()).Fixf("shorten the bridge's name")
	}
	l.VLANFiltering = l.VLAN != 0 || Read[[]json.RawMessage](r, "vlanTrunk", nil) != nil
}
