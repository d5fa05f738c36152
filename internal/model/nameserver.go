package model

import (
	"net/netip"
	"slices"
)

const (
	// DNSPort is where clients send their queries, and where the agent's resolver takes them over UDP.
	DNSPort uint16 = 53
	// ResolverTCPPort is where a rule sends the TCP connections for DNSPort. Linux lets no two sockets listen on one
	// TCP port if either has all addresses, so the resolver would keep a dnsmasq from starting, or the other way round.
	ResolverTCPPort uint16 = 653
)

// Nameserver says that a network's containers are told to send their DNS queries to their gateway.
type Nameserver struct {
	// Domain has the names that are answered there.
	Domain string `json:"domain"`
	// Upstreams get all other queries. It is empty for the host's own resolvers.
	Upstreams []netip.AddrPort `json:"upstreams,omitempty"`
}

// Gateway is the host's address in a subnet of containers.
type Gateway struct {
	Addr   netip.Addr
	Subnet netip.Prefix
	// Link leads to the containers. It is empty if each has a veth of its own.
	Link string
}

// Gateways returns those of the pools whose containers the host routes for.
func (n Network) Gateways() (gateways []Gateway) {
	for _, pool := range n.Pools {
		for _, r := range pool.Ranges {
			gateway := Gateway{Addr: r.Gateway, Subnet: r.Subnet, Link: pool.Link}
			if pool.Routed && r.Gateway.IsValid() && !slices.Contains(gateways, gateway) {
				gateways = append(gateways, gateway)
			}
		}
	}
	return gateways
}
