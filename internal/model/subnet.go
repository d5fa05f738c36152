package model

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/pkg/portmap"
)

// Subnet is one subnet of a network, and how its traffic is treated. Where no link tells the
// containers from the rest of a LAN, each container's address is a Subnet by itself.
type Subnet struct {
	Backend Backend      `json:"backend"`
	Prefix  netip.Prefix `json:"subnet"`
	// Peers is the whole subnet around Prefix, if that is a single container or a Part.
	Peers netip.Prefix `json:"peers,omitzero"`
	// Siblings are a ptp network's other subnets of this family. With no link in common, only
	// their addresses show that they are neighbours.
	Siblings []netip.Prefix `json:"siblings,omitempty"`
	// Span is the range around the subnet, if the network goes on to other hosts. All of it counts as
	// neighbours.
	Span netip.Prefix `json:"cluster,omitzero"`
	// Link is the host's interface to the subnet. It is empty if there are many.
	Link string `json:"link,omitempty"`
	// Routed means that the host is the subnet's gateway, so the subnet holds
	// containers alone. Otherwise it may be a LAN, which we must not open.
	Routed bool `json:"routed,omitempty"`

	// Outbound means that our rules accept the connections that the containers start.
	Outbound bool `json:"outbound,omitempty"`
	// Masquerade means that those connections get the host's address when they leave the subnet.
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
	Ingress Ingress `json:"ingress,omitempty"`
	// AllowFrom is empty if anyone may use the mapped ports.
	AllowFrom []netip.Prefix `json:"allowFrom,omitempty"`

	// SNAT says which clients of mapped ports are masqueraded.
	SNAT portmap.SNAT `json:"snat"`
	// Unmarked means that the containers' own iptables chains do not mark packets for SNAT, so the
	// subnet's rules must see to it.
	Unmarked bool `json:"unmarked,omitempty"`
	// Indirect means that replies would bypass the host, so all clients of mapped ports are masqueraded.
	Indirect bool `json:"indirect,omitempty"`
	// KeepSourceOn names a link whose clients keep their address although the subnet is Indirect.
	KeepSourceOn string `json:"keepSourceOn,omitempty"`
	// Mark is the packet mark of the clients that do not arrive on KeepSourceOn. It is 0 for the stock
	// plugin's default bit.
	Mark uint32 `json:"mark,omitempty"`
	// Bypass are the clients that a container answers through another interface.
	// They are masqueraded even if the subnet is not Indirect.
	Bypass []netip.Prefix `json:"bypass,omitempty"`

	// Part means that Prefix is only some of the addresses of Peers, whose containers were started
	// with other settings than the rest. The rules of the whole subnet enforce AllowFrom and
	// IngressPublished for it.
	Part bool `json:"-"`
}

// WithAccess returns the subnet under a network's access. Ingress can be decided only
// for traffic that the host routes.
func (s Subnet) WithAccess(access Access) Subnet {
	s.AllowFrom = access.AllowFrom
	if !s.Routed {
		return s
	}
	s.Ingress = access.Ingress
	if s.Ingress == "" && s.OpenByDefault {
		s.Ingress = IngressOpen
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
	if !s.Masquerade || s.Span.Contains(dst) {
		return false
	}
	return !slices.ContainsFunc(s.NoMasquerade, func(p netip.Prefix) bool { return p.Contains(dst) })
}

// Same reports whether both are the same prefix on the same link, whatever their
// other settings.
func (s Subnet) Same(o Subnet) bool { return s.Prefix == o.Prefix && s.Link == o.Link }
