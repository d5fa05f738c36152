package plan

import (
	"errors"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
)

// ErrNoSubnet is in the fault of a cluster network's plan before the node's first claim.
var ErrNoSubnet = errors.New("this node has no subnet yet")

// joinCluster gives the plan the node's own subnets. Where the configuration and the
// membership differ in more than their ranges, the membership counts: the other nodes
// have agreed to it, and a runtime's copy of the conflist may be old.
func (p *Plan) joinCluster() {
	cfg := p.Config
	m, err := p.facts.Membership()
	var subnets []netip.Prefix
	switch fixed := cfg.FixedSubnets(); {
	case err != nil:
	case m == nil:
		err = cnierr.Retry.Errorf("network %s: %w; start nomad-bridge-agent, which claims one, and read its log if it runs already", cfg.Name, ErrNoSubnet)
	case !slices.Equal(m.Ranges, cfg.Cluster.Ranges):
		err = config.Faultf("cluster.ranges", "differs from what this node joined network %s with, where it has %v of %v", cfg.Name, m.Self.Subnets, m.Prefixes()).
			Fixf("put the ranges back, or see the log of nomad-bridge-agent")
	case fixed != nil && !slices.Equal(fixed, m.Self.Subnets):
		err = config.Faultf("cluster", "network %s asks for %v, but the other nodes route %v to this one", cfg.Name, fixed, m.Self.Subnets).
			Fixf("put the subnet back, or restart nomad-bridge-agent to have it claim the new one")
	default:
		p.Membership, subnets = m, m.Self.Subnets
	}
	var fault error
	p.Config, fault = cfg.OnSubnets(subnets)
	p.fail(fault)
	p.fail(err)
}

// rangeAround returns the cluster's range that holds addr, which is not valid if none does.
func (p *Plan) rangeAround(addr netip.Addr) netip.Prefix {
	if cluster := p.Config.Cluster; cluster != nil {
		for _, r := range cluster.Ranges {
			if r.Subnet.Contains(addr) {
				return r.Subnet
			}
		}
	}
	return netip.Prefix{}
}
