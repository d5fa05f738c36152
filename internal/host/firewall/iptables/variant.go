package iptables

import (
	"context"
	"slices"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// The kernel applies the rules of both variants. If the iptables command is switched from one
// to the other while containers run, the first still has their ports, where no DEL would look.
// So our rules move to the variant in use. Only our accepts stay behind, and are kept up to
// date, since no other table can undo a drop in that variant's FORWARD chain.

// formerRuleset returns the rules of the variant that is not c's, if we have written there.
func (c command) formerRuleset(ctx context.Context, want firewall.Target) *ruleset {
	variant := Legacy
	if c.variant == Legacy {
		variant = NFT
	}
	if !c.mayHoldOurs(ctx, variant) {
		return nil
	}
	former, err := findNamed(ctx, c.family, c.name+"-"+string(variant))
	if err != nil {
		return nil // Without its program, nobody has switched from it.
	}
	have, _ := former.read(ctx, leftBehind(want), nil) // If this fails, `doctor` reports the rules there.
	if !have.holdsOurRules() {
		return nil
	}
	return &ruleset{command: former, have: have}
}

// mayHoldOurs asks the kernel alone, so a host with one variant starts no process for the other.
func (c command) mayHoldOurs(ctx context.Context, variant Variant) bool {
	if variant == Legacy {
		tables, _ := files.ReadRaw(legacyTables[c.family]) // it is missing without the module
		return len(tables) > 0
	}
	var conn nft.Conn
	defer conn.Close()
	return slices.ContainsFunc([]Chain{admitChain, guardChain}, func(chain Chain) bool {
		found, _ := conn.Chain(ctx, c.table(chain.Table), chain.Name) // the kernel may have no nftables
		return found != nil
	})
}

// leftBehind returns what the former variant is to hold. It pretends that every network
// uses the nftables backend, for which iptables holds the accepts and nothing else.
func leftBehind(want firewall.Target) firewall.Target {
	want.Chains = slices.Clone(want.Chains)
	want.Subnets = slices.Clone(want.Subnets)
	for i := range want.Chains {
		want.Chains[i].Backend = model.NFTables
	}
	for i := range want.Subnets {
		want.Subnets[i].Backend = model.NFTables
	}
	want.Removals = slices.Clone(want.Removals)
	want.RetiredGuards = slices.Clone(want.RetiredGuards)
	for _, p := range want.PortSets {
		want.Removals = append(want.Removals, model.Removal{Owner: p.Owner})
	}
	for _, guard := range want.LoopbackGuards {
		want.RetiredGuards = append(want.RetiredGuards, guard.Link)
	}
	want.PortSets, want.Exemptions, want.LoopbackGuards = nil, nil, nil
	return want
}
