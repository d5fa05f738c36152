package model

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/pkg/portmap"
)

// Backend is a way to write rules.
type Backend string

// The values of the backend key.
const (
	IPTables Backend = "iptables"
	NFTables Backend = "nftables"
)

// Ingress says whether routed hosts may connect straight to a container.
type Ingress string

// The values of the ingress key.
const (
	IngressOpen      Ingress = "open"
	IngressPublished Ingress = "published"
)

// Rules is everything that the firewall should hold.
type Rules struct {
	Chains  []SharedChains
	Subnets []Subnet
	// Joined are groups of subnets whose containers may connect straight to each other, although
	// the subnets are private.
	Joined [][]netip.Prefix
	Guards []Guard
	// Transit has a table of its own. It is empty unless it was we who turned forwarding on.
	Transit []Transit
	// PortSets are ordered newest first: the first to name a port gets it.
	PortSets []PortSet
	// Exemptions come before all port sets.
	Exemptions []Exemption
	// Removals are containers whose rules must go, whoever wrote them.
	Removals []Removal
	// Recorded are the addresses of all attachments that have a record, whether live, dead or
	// being removed.
	Recorded []netip.Addr
	// Unrecorded says which rules of ours stay although nothing above asks for them. If it is nil,
	// nothing has been seen, and all of them stay.
	Unrecorded Unrecorded
	// Holders maps each address of a live attachment to its container's ID. Another container's
	// stock rules for it are stale.
	Holders map[netip.Addr]string
	// Adding are the IDs of containers with a call under way. Their stock rules are never taken for stale.
	Adding []string
}

// Uses reports whether a network relies on a backend in any of the families.
func (r Rules) Uses(backend Backend, families ...Family) bool {
	return slices.ContainsFunc(r.Chains, func(c SharedChains) bool {
		return c.Backend == backend && slices.Contains(families, c.Family)
	})
}

// SharedChains is what a network needs in one family before its first container.
type SharedChains struct {
	Backend Backend `json:"backend"`
	Family  Family  `json:"family"`
	MarkBit int     `json:"markBit"`
	// AdminChain is the operator's chain, consulted before our accepts, if any.
	AdminChain string `json:"adminChain"`
}

// Subnet is one subnet of a network, and how its traffic is treated. Where no
// link tells the containers from the rest of a LAN, each is a subnet by itself.
type Subnet struct {
	Backend Backend      `json:"backend"`
	Prefix  netip.Prefix `json:"subnet"`
	// Peers is the subnet around one that is a single container, or a Part.
	Peers netip.Prefix `json:"peers,omitzero"`
	// Siblings are a ptp network's other subnets of this family. With no link in common, only
	// their addresses show that they are neighbours.
	Siblings []netip.Prefix `json:"siblings,omitempty"`
	// Span is the range around the subnet, if the network goes on to other hosts. All of it counts as
	// neighbours.
	Span netip.Prefix `json:"cluster,omitzero"`
	// Link is the host's interface to the subnet; empty if there are many.
	Link string `json:"link,omitempty"`
	// Routed means that the host is the subnet's gateway, so the subnet holds
	// containers alone. Otherwise it may be a LAN, which we must not open.
	Routed     bool `json:"routed,omitempty"`
	Outbound   bool `json:"outbound,omitempty"`
	Masquerade bool `json:"masquerade,omitempty"`
	// NoMasquerade are the destinations that see a container's own address even so.
	NoMasquerade []netip.Prefix `json:"noMasquerade,omitempty"`
	// OpenByDefault means that ingress is open unless the network's access says otherwise.
	OpenByDefault bool `json:"opens,omitempty"`
	// Private means that nobody is meant to route to the subnet, which is masqueraded. From
	// outside, only NoMasquerade, Span and the subnets that are Joined with it may connect
	// straight to a container.
	Private bool `json:"private,omitempty"`
	// Ingress is empty if direct connections are left to the host's firewall.
	Ingress   Ingress        `json:"ingress,omitempty"`
	AllowFrom []netip.Prefix `json:"allowFrom,omitempty"`
	SNAT      portmap.SNAT   `json:"snat"`
	// Unmarked means that no container's own iptables chain serves SNAT.
	Unmarked bool `json:"unmarked,omitempty"`
	// Indirect means that replies would bypass the host, so clients of mapped
	// ports are masqueraded, except those that arrive on the link KeepSourceOn.
	Indirect     bool   `json:"indirect,omitempty"`
	KeepSourceOn string `json:"keepSourceOn,omitempty"`
	// Mark tells the others apart. It is 0 for the stock plugin's default bit.
	Mark uint32 `json:"mark,omitempty"`
	// Bypass are the clients that a container answers through another interface.
	// They are masqueraded even if the subnet is not Indirect.
	Bypass []netip.Prefix `json:"bypass,omitempty"`
	// Part marks some of the addresses of Peers, whose containers were started with
	// other settings than the rest. The rules of Peers set their limits.
	Part bool `json:"-"`
}

// WithAccess returns the subnet under a network's access. Ingress can be decided only
// for traffic that the host routes.
func (s Subnet) WithAccess(access Access) Subnet {
	if s.AllowFrom = access.AllowFrom; s.Routed {
		if s.Ingress = access.Ingress; s.Ingress == "" && s.OpenByDefault {
			s.Ingress = IngressOpen
		}
	}
	return s
}

// InForce returns the subnet as its rules are to be written. Private is only a default,
// so it gives way to an ingress that the network has chosen.
func (s Subnet) InForce(access Access) Subnet {
	s = s.WithAccess(access)
	if access.Ingress == IngressOpen || s.Ingress == IngressPublished {
		s.Private = false
	}
	return s
}

// Masquerades reports whether connections that leave the subnet for dst get the host's address.
func (s Subnet) Masquerades(dst netip.Addr) bool {
	return s.Masquerade && !s.Span.Contains(dst) && !slices.ContainsFunc(s.NoMasquerade, func(p netip.Prefix) bool { return p.Contains(dst) })
}

// Same reports whether both are the same prefix on the same link, whatever their
// other settings.
func (s Subnet) Same(o Subnet) bool { return s.Prefix == o.Prefix && s.Link == o.Link }

// PortSet is the port mappings of one attachment.
type PortSet struct {
	Owner    portmap.Owner
	Backend  Backend
	Mappings []portmap.Mapping
	// Targets holds at most one container address of each family.
	Targets []netip.Prefix
	SNAT    portmap.SNAT
	// Opaque means that only the stock portmap plugin can write these rules.
	Opaque bool
}

// Exemption keeps a listener's clients from a container that maps its port on every address.
type Exemption struct {
	Listener
	Backend   Backend
	Container netip.Addr
}

// Removal is a container that is being deleted or is dead.
type Removal struct {
	Owner portmap.Owner
	// Stock means that stock plugins may have written masquerade rules for the
	// owner, and forward rules for Addrs.
	Stock bool
	Addrs []netip.Addr
}
