package model

import (
	"net/netip"

	"nomad-bridge-cni/pkg/portmap"
)

// Ports is an attachment's port mappings, as its record stores them.
type Ports struct {
	Mappings []portmap.Mapping `json:"mappings,omitempty"`
	// Targets are the container's addresses that the mappings lead to, at most one of each family.
	Targets []netip.Prefix `json:"targets,omitempty"`
	SNAT    portmap.SNAT   `json:"snat,omitempty"`
	// Backend is where the rules are. It can differ from the network's only if Opaque is set.
	// It stays set when a repeated ADD takes all mappings away, so that their rules get removed.
	Backend Backend `json:"backend,omitempty"`
	// Opaque means that only the stock portmap plugin can write the rules.
	Opaque bool `json:"opaque,omitempty"`
	// Spared are the host's listeners on loopback addresses, which the mappings leave alone.
	Spared []Listener `json:"spared,omitempty"`
}

// Listener is a socket of the host's that takes new clients at one address.
type Listener struct {
	Protocol portmap.Protocol `json:"protocol"`
	At       netip.AddrPort   `json:"at"`
}

// PortSet is the port mappings of one attachment, as the firewall needs them.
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

// Exemption lets a Listener keep its clients, although a container maps its port on every address.
type Exemption struct {
	Listener
	Backend   Backend
	Container netip.Addr
}
