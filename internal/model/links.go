package model

import (
	"net/netip"
	"time"
)

// Links is the links, routes and sysctls that the host should have.
type Links struct {
	Bridges   []Bridge   `json:"bridges,omitempty"`
	HostLinks []HostLink `json:"hostLinks,omitempty"`
	// Forward4 and Forward6 ask that the host forward packets of that family.
	Forward4 bool `json:"forward4,omitempty"`
	Forward6 bool `json:"forward6,omitempty"`
	// DelegateForwards means that a stock plugin will turn forwarding on for whichever
	// families its IPAM plugin gives, which are not known beforehand.
	DelegateForwards bool `json:"delegateForwards,omitempty"`
	// Idle means that no container is attached, and none is being added.
	Idle bool `json:"-"`
	// Localnet names other programs' links that need route_localnet. They lead to containers, whose
	// mapped ports are to answer clients on 127.0.0.1.
	Localnet []string `json:"localnet,omitempty"`
	// Filtered names the bridges whose own traffic must pass the forward chains.
	Filtered []string `json:"filtered,omitempty"`
	// Unreachable are routed subnets. Each container has a route of its own, and packets for the other
	// addresses must not follow the default route.
	Unreachable []netip.Prefix `json:"unreachable,omitempty"`
	// Watched names links that a feature relies on. They are only looked at.
	Watched []string `json:"watched,omitempty"`
	// Veths and Routes each belong to one container.
	Veths  []Veth  `json:"-"`
	Routes []Route `json:"-"`
	Unused Unused  `json:"-"`
}

// SharedNames returns the names of the links that belong to no single container.
func (l Links) SharedNames() (names []string) {
	for _, bridge := range l.Bridges {
		names = append(names, bridge.Name)
	}
	for _, link := range l.HostLinks {
		names = append(names, link.Name)
	}
	return append(names, l.Watched...)
}

// NeedForwarding reports whether the host must forward packets of some family.
func (l Links) NeedForwarding() bool { return l.Forward4 || l.Forward6 || l.DelegateForwards }

// Unused is what the host must no longer have.
type Unused struct {
	// Links names the links to delete.
	Links []string
	// Localnet names the links on which to turn route_localnet off.
	Localnet []string
	// Filtered names the bridges on which to turn br_netfilter off.
	Filtered []string
	// Gateways holds addresses by the name of their bridge.
	Gateways map[string][]netip.Prefix
	Routes   []Route
	// Unreachable are the subnets whose unreachable route is to go.
	Unreachable []netip.Prefix
}

// Bridge is a bridge that containers are ports of. If someone else created it,
// its MAC, its MTU and its other addresses are left as they are.
//
// A routed network may have one that never gets a port, and only holds its gateways.
type Bridge struct {
	Name          string `json:"name"`
	MAC           string `json:"mac"`
	MTU           int    `json:"mtu"`
	Promisc       bool   `json:"promisc,omitempty"`
	VLANFiltering bool   `json:"vlanFiltering,omitempty"`
	// Gateways are the host's addresses in the containers' subnets.
	Gateways []netip.Prefix `json:"gateways,omitempty"`
	// Localnet lets clients on 127.0.0.1 reach mapped ports.
	Localnet bool `json:"localnet,omitempty"`
}

// HostLink is the host's own sibling of the containers' macvlan or ipvlan links.
// The kernel passes nothing between such a link and its parent, so this is the
// host's only way to them.
type HostLink struct {
	Name string `json:"name"`
	// Kind is "macvlan" or "ipvlan".
	Kind   string `json:"kind"`
	Parent string `json:"parent"`
	// Mode is an ipvlan's mode, which all links of one parent share.
	Mode string `json:"mode,omitempty"`
	MTU  int    `json:"mtu,omitempty"`
	// Addrs get a full-length prefix, so that the host's LAN traffic stays on
	// the parent.
	Addrs []netip.Addr `json:"addrs,omitempty"`
	// Localnet lets clients on 127.0.0.1 reach mapped ports.
	Localnet bool `json:"localnet,omitempty"`
}

// Veth is the host's end of a container's veth pair.
type Veth struct {
	Name  string `json:"name"`
	Index int    `json:"index"`
	// Bridge is empty for a point-to-point link.
	Bridge   string `json:"bridge,omitempty"`
	Hairpin  bool   `json:"hairpin,omitempty"`
	Isolated bool   `json:"isolated,omitempty"`
	// VLANs is the port's membership, if the bridge filters VLANs.
	VLANs []VLAN `json:"vlans,omitempty"`
	// Localnet lets clients on 127.0.0.1 reach mapped ports.
	Localnet bool   `json:"localnet,omitempty"`
	Shaper   Shaper `json:"shaper,omitzero"`
	// Gateways are the host's addresses on a point-to-point link.
	Gateways []netip.Prefix `json:"-"`
}

// Shaper says whether a plugin that the runtime calls after ours gives a veth an ingress qdisc. It
// cannot if we have added a qdisc before.
type Shaper struct {
	// Possible means that this could not be ruled out.
	Possible bool `json:"possible,omitempty"`
	// DueBy is set if the conflist has such a plugin. It is the time from boot by which that will have run.
	DueBy time.Duration `json:"dueBy,omitempty"`
}

// VLAN is one VLAN of a bridge port.
type VLAN struct {
	ID       uint16 `json:"id"`
	PVID     bool   `json:"pvid,omitempty"`
	Untagged bool   `json:"untagged,omitempty"`
}

// Route leads to one container through a link of the host's.
type Route struct {
	To   netip.Addr
	Link string
}
