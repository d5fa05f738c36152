package iptables

import (
	"context"

	"nomad-bridge-cni/internal/model"
)

// StockCommits returns how many transactions stock portmap takes to write new
// publications under the nft variant: one for each chain and each rule.
func StockCommits(added []model.PortSet) (commits uint32) {
	for _, family := range model.Families {
		for _, c := range containers(model.Rules{PortSets: added}, family) {
			commits += uint32(1 + len(c.rules) + len(c.jumps))
		}
	}
	return commits
}

// Remove deletes the publications' chains without a listing, and returns how many
// transactions that took. The caller must know that the rules are in sync, and
// that no other publication shares a chain.
func Remove(ctx context.Context, gone []model.PortSet) (commits uint32, err error) {
	for _, family := range model.Families {
		s := &script{}
		for _, c := range containers(model.Rules{PortSets: gone}, family) {
			s.remove(Listing{dnatChain: {Rules: c.jumps}}, c.chain, dnatChain.Name)
		}
		if len(s.tables) == 0 {
			continue
		}
		program, err := find(family)
		if err == nil {
			err = program.restore(ctx, s.String())
		}
		if err != nil {
			return commits, err
		}
		commits++
	}
	return commits, nil
}
