package iptables

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

const portChainPrefix = "CNI-DN-"

func portChain(owner portmap.Owner) Chain { return Chain{"nat", owner.ChainName("DN-")} }

// container is the desired content of one CNI-DN chain. Attachments of one
// container to one network share the chain, as they do under stock portmap.
type container struct {
	model.PortSet
	chain        Chain
	addr         netip.Addr
	rules, jumps []string
}

// containers returns the desired chains of a family, newest first.
func containers(want firewall.Target, family model.Family) []*container {
	var list []*container
	byOwner := map[portmap.Owner]*container{}
	for _, p := range want.PortSets {
		for _, target := range p.Targets {
			if p.Backend != model.IPTables || model.FamilyOf(target.Addr()) != family {
				continue
			}
			c := byOwner[p.Owner]
			if c == nil {
				c = &container{PortSet: p, chain: portChain(p.Owner), addr: target.Addr()}
				byOwner[p.Owner] = c
				list = append(list, c)
			}
			c.rules = append(c.rules, portmap.ChainRules(p.Mappings, target, p.SNAT)...)
			c.jumps = append(c.jumps, p.Owner.Jumps(p.Mappings)...)
		}
	}
	return list
}

// diffPorts brings the containers' chains, and the order of the jumps to them,
// in line. A chain that belongs to no port set or removal may be a stock
// container's or that of an ADD under way, so it is outranked but not removed.
func diffPorts(s *script, have Listing, want firewall.Target, family model.Family) {
	wanted := containers(want, family)
	// pending holds the chains of the wanted containers that the loop below has not reached.
	pending := map[string]bool{}
	for _, c := range wanted {
		pending[c.chain.Name] = true
	}
	gone := removeContainers(s, have, want.Removals, pending)
	order := newJumpOrder(have[dnatChain].Rules, gone)
	retired := !want.Uses(model.IPTables, family) && have.hasServedNetworks()
	if retired && len(order.byChain) == 0 {
		removeHostportChains(s, have)
	}

	// The oldest comes first, so the pending chains are those of newer containers. Only they
	// may stay ahead of the one in hand.
	done := map[string]bool{}
	for _, c := range slices.Backward(wanted) {
		what := fmt.Sprintf("port mappings of %s on %s", c.Owner.ContainerID, c.Owner.Network)
		if !c.Opaque {
			c.diff(s, have, order, what)
		} else if len(have[c.chain].Rules) == 0 || len(order.byChain[c.chain.Name]) == 0 {
			s.Note(model.Missing, what)
			s.Lost = append(s.Lost, c.Owner)
		}
		moved := order.promote(s, c.chain.Name, func(chain string) bool { return pending[chain] })
		if moved {
			s.Note(model.Shadowed, what)
			s.Rewired = append(s.Rewired, c.addr)
		}
		delete(pending, c.chain.Name)
		done[c.chain.Name] = true
	}
	s.Stock = stockIn(have, func(chain string) bool { return gone[chain] || done[chain] })
}

func (c *container) diff(s *script, have Listing, order *jumpOrder, what string) {
	var present []string
	for _, j := range order.byChain[c.chain.Name] {
		present = append(present, j.spec)
	}
	sameRules := have.has(c.chain) && slices.Equal(c.rules, have[c.chain].Rules)
	sameJumps := slices.Equal(slices.Sorted(slices.Values(present)), slices.Sorted(slices.Values(c.jumps)))
	if sameRules && sameJumps {
		return
	}
	if len(present) > len(c.jumps) {
		s.Note(model.Duplicated, what)
	} else {
		s.Note(model.Missing, what)
	}
	s.Rewired = append(s.Rewired, c.addr)
	if !sameRules {
		s.replace(c.chain, c.rules)
	}
	if !sameJumps {
		order.replace(s, c.chain.Name, c.jumps)
	}
}

// removeHostportChains takes away the shared nat chains once the last network
// has left this backend and no stock container uses them.
func removeHostportChains(s *script, have Listing) {
	if !have.has(dnatChain) {
		return
	}
	for chain := range have {
		if strings.HasPrefix(chain.Name, portChainPrefix) && !s.removes(chain) {
			return
		}
	}
	s.Note(model.Stale, "CNI-HOSTPORT chains")
	s.remove(have, dnatChain, "PREROUTING", "OUTPUT")
	s.remove(have, masqChain, "POSTROUTING")
	s.remove(have, setMarkChain)
}
