package model

import "net/netip"

// NSID is the host namespace's number for another network namespace. The kernel
// answers requests that name one for as long as anything holds that namespace,
// with or without a path to it.
type NSID int32

// NoNSID is the number of a namespace that has none.
const NoNSID NSID = -1

// Sandbox identifies a container's network namespace until the next boot.
type Sandbox struct {
	// Path is where the namespace was. It may since have been removed or reused.
	Path string `json:"path"`
	NSID NSID   `json:"nsid"`
	// Cookie tells apart the namespaces that had one reusable NSID in turn.
	Cookie uint64 `json:"cookie,omitempty"`
}

// NoSandbox stands for a namespace that is unknown or gone.
var NoSandbox = Sandbox{NSID: NoNSID}

// Is reports whether both are the same namespace, by whatever path.
func (s Sandbox) Is(o Sandbox) bool {
	return s.NSID != NoNSID && s.NSID == o.NSID && s.Cookie == o.Cookie
}

// LinkID identifies a link within its namespace.
type LinkID struct {
	Name  string `json:"name"`
	Index int    `json:"index,omitempty"`
	MAC   string `json:"mac,omitempty"`
}

// Link is a link as the kernel reports it.
type Link struct {
	LinkID
	Kind string
	// Up is the administrator's switch. Running says that the link passes packets.
	Up, Running bool
	MTU         int
	// Master is the index of the bridge that the link is a port of.
	Master int
	// Parent is the index of a veth's other end, or of a macvlan's lower link.
	Parent int
	// ParentNS is the namespace of Parent, or NoNSID if that is the link's own.
	ParentNS NSID
}

// Links is the links, routes and sysctls that the host should have.
type Links struct {
	Bridges   []Bridge   `json:"bridges,omitempty"`
	HostLinks []HostLink `json:"hostLinks,omitempty"`
	Forward4  bool       `json:"forward4,omitempty"`
	Forward6  bool       `json:"forward6,omitempty"`
	// DelegateForwards means that a stock plugin will turn forwarding on for whichever
	// families its IPAM plugin gives, which are not known beforehand.
	DelegateForwards bool `json:"delegateForwards,omitempty"`
	// Idle means that no container is attached, or on its way.
	Idle bool `json:"-"`
	// Localnet names other programs' links that lead to containers, and through which
	// clients on 127.0.0.1 are to reach mapped ports.
	Localnet []string `json:"localnet,omitempty"`
	// Filtered names the bridges whose own traffic must pass the forward chains.
	Filtered []string `json:"filtered,omitempty"`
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
	// Links and Localnet name links: those to delete, and those on which to turn
	// route_localnet off.
	Links, Localnet []string
	// Filtered names the bridges on which to turn br_netfilter off.
	Filtered []string
	// Gateways holds addresses by the name of their bridge.
	Gateways map[string][]netip.Prefix
	Routes   []Route
}

// Owned is what we have asked of the host's links, and must undo once no network
// needs it. A bridge's Localnet says that it was we who turned that on.
type Owned struct {
	Bridges   []Bridge `json:"bridges,omitempty"`
	HostLinks []string `json:"hostLinks,omitempty"`
	// Localnet names the links of Links.Localnet on which we turned that on.
	Localnet []string `json:"localnet,omitempty"`
	// Filtered names the bridges on which we turned br_netfilter on.
	Filtered []string `json:"filtered,omitempty"`
	// Guarded are the links whose guards we restore: those that a network asks for, and
	// those that one did, for as long as route_localnet is on there.
	Guarded []LinkPattern `json:"guarded,omitempty"`
	// Occupied names the bridges that no network needs, and that containers are still on.
	Occupied []string `json:"occupied,omitempty"`
}

// Bridge is a bridge that containers are ports of. If someone else created it,
// its MAC, its MTU and its other addresses are left as they are.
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
	Localnet bool `json:"localnet,omitempty"`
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
