package nftables

import (
	"context"
	"slices"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// Releases up to 1.1.0 have the chain loopback at prerouting. The kernel cannot move a chain, and a new table
// would lack the orphans' rules. So that one chain is made anew.

// moveLoopback returns the difference that does so, and the layout and the kernel's table without that chain.
// The guards that the chain holds for lost records are written in today's form.
func (s Backend) moveLoopback(ctx context.Context, want firewall.Target, have nft.KernelTable) (
	move nft.Difference, rest nft.Layout, haveRest nft.KernelTable, err error,
) {
	var old firewall.Findings
	for _, rule := range have.Rules[chainLoopback] {
		old.KeepOrphanRule(want, model.NFTables, rule.Comment)
	}
	want.LoopbackGuards = slices.Clone(want.LoopbackGuards)
	for _, link := range old.OrphanGuards {
		want.LoopbackGuards = append(want.LoopbackGuards, model.LoopbackGuard{Backend: model.NFTables, Link: link})
	}
	rest, err = design{want}.Build()
	if err != nil {
		return move, rest, haveRest, err
	}
	at := slices.IndexFunc(rest.Chains, isLoopback)
	move = nft.Renewal(nft.Inet(TableName), rest.Chains[at])
	rest.Chains = slices.Delete(rest.Chains, at, at+1)
	haveRest, err = s.Conn.ReadParts(ctx, nft.Inet(TableName), rest)
	return move, rest, haveRest, err
}

func isLoopback(c nft.Chain) bool { return c.Name == chainLoopback }
