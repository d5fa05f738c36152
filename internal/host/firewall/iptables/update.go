package iptables

import (
	"context"
	"slices"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
)

// StockCommits returns how many transactions stock portmap takes to write new
// port sets under the nft variant: one for each chain and each rule.
func StockCommits(added []model.PortSet) (commits uint32) {
	for _, family := range model.Families {
		for _, c := range containers(firewall.Target{Rules: model.Rules{PortSets: added}}, family) {
			commits += uint32(1 + len(c.rules) + len(c.jumps))
		}
	}
	return commits
}

// UpdatePorts changes only these port sets, without reading the kernel, and returns how many nftables
// transactions that took. It ignores the other backend's. The caller must know that the rules are in
// order, and that no other port set has the same ports or owner. It runs one iptables-restore for
// each family, and cannot exchange a chain: one of before and after must be empty.
func UpdatePorts(ctx context.Context, before, after []model.PortSet) (commits uint32, err error) {
	for _, family := range model.Families {
		s := updateOf(before, after, family)
		if len(s.tables) == 0 {
			continue
		}
		program, err := find(ctx, family)
		if err == nil {
			err = program.write(ctx, s)
		}
		if err != nil {
			return commits, err
		}
		commits++
	}
	return commits, nil
}

// PortLines returns the lines of iptables-restore that write the chains and rules of
// the port sets into the nat table of one family.
func PortLines(sets []model.PortSet, family model.Family) []string {
	s := updateOf(nil, sets, family)
	nat := s.table(dnatChain)
	return slices.Concat(nat.declarations, nat.edits)
}

// updateOf deletes the chains of port sets that the kernel has just as wanted, and
// writes those of new ones. It fails on a new chain that is already there.
func updateOf(gone, added []model.PortSet, family model.Family) (s script) {
	for _, c := range containers(firewall.Target{Rules: model.Rules{PortSets: gone}}, family) {
		s.remove(Listing{dnatChain: {Rules: c.jumps}}, c.chain, dnatChain.Name)
	}
	for _, c := range containers(firewall.Target{Rules: model.Rules{PortSets: added}}, family) {
		t := s.table(c.chain)
		t.declarations = append(t.declarations, "-N "+c.chain.Name)
		for _, spec := range c.rules {
			s.edit("-A", c.chain, spec)
		}
		for _, spec := range c.jumps {
			s.edit("-A", dnatChain, spec)
		}
	}
	return s
}
