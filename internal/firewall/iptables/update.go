package iptables

import (
	"context"

	"nomad-bridge-cni/internal/model"
)

// StockCommits returns how many transactions stock portmap takes to write new
// port sets under the nft variant: one for each chain and each rule.
func StockCommits(added []model.PortSet) (commits uint32) {
	for _, family := range model.Families {
		for _, c := range containers(model.Rules{PortSets: added}, family) {
			commits += uint32(1 + len(c.rules) + len(c.jumps))
		}
	}
	return commits
}

// Update implements firewall.Syncer. Stock portmap has written the chains of
// after, so it only removes those of before.
func (Syncer) Update(ctx context.Context, before, _ []model.PortSet) (commits uint32, err error) {
	for _, family := range model.Families {
		s := removalOf(before, family)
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

// removalOf deletes the chains of port sets that the kernel has just as wanted.
func removalOf(gone []model.PortSet, family model.Family) (s script) {
	for _, c := range containers(model.Rules{PortSets: gone}, family) {
		s.remove(Listing{dnatChain: {Rules: c.jumps}}, c.chain, dnatChain.Name)
	}
	return s
}
