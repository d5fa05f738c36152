package nftables

import (
	"context"
	"fmt"
	"slices"
	"strings"

	nft "github.com/google/nftables"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
)

// stockChains returns where the nftables backends of stock plugins put a
// container's rules.
func stockChains() []*nft.Chain {
	list := []*nft.Chain{{Table: &nft.Table{Name: "cni_plugins_masquerade", Family: nft.TableFamilyINet}, Name: "masq_checks"}}
	for _, family := range []nft.TableFamily{nft.TableFamilyIPv4, nft.TableFamilyIPv6} {
		for _, name := range []string{"hostports", "hostip_hostports", "masquerading"} {
			list = append(list, &nft.Chain{Table: &nft.Table{Name: "cni_hostport", Family: family}, Name: name})
		}
	}
	return list
}

// removeStock queues the deletion of the removed containers' stock rules. Those
// carry the container's ID in a comment.
func (c *Conn) removeStock(ctx context.Context, report *firewall.Report, removals []model.Removal) error {
	removals = slices.DeleteFunc(slices.Clone(removals), func(r model.Removal) bool { return !r.Stock })
	if len(removals) == 0 {
		return nil
	}
	for _, chain := range stockChains() {
		rules, err := c.Rules(ctx, chain.Table, chain.Name)
		if err != nil {
			return fmt.Errorf("table %s: %w", chain.Table.Name, err)
		}
		for _, rule := range rules {
			i := slices.IndexFunc(removals, func(r model.Removal) bool {
				return rule.Comment == r.Owner.ContainerID || isMasqueradeOf(rule.Comment, r)
			})
			if i < 0 {
				continue
			}
			report.Note(model.Stale, fmt.Sprintf("rule of %s in %s", removals[i].Owner.ContainerID, chain.Table.Name))
			if err := c.nft.DelRule(&nft.Rule{Table: chain.Table, Chain: chain, Handle: rule.Handle}); err != nil {
				return err
			}
		}
	}
	return nil
}

// isMasqueradeOf reads "HASH-HASH, net: N, if: I, id: ID", which stock cuts at
// 128 bytes.
func isMasqueradeOf(comment string, r model.Removal) bool {
	const limit, leastID = 128, 12
	head, id, _ := strings.Cut(comment, ", id: ")
	cut := len(comment) >= limit && len(id) >= leastID && strings.HasPrefix(r.Owner.ContainerID, id)
	return strings.Contains(head, ", net: "+r.Owner.Network+", ") && (id == r.Owner.ContainerID || cut)
}

// DeleteChains deletes chains of any table in one transaction. jumps holds the handles of the
// rules that lead to them, by the chain that those are in.
func (c *Conn) DeleteChains(ctx context.Context, t *nft.Table, names []string, jumps map[string][]uint64) error {
	if err := c.open(ctx); err != nil {
		return err
	}
	for parent, handles := range jumps {
		for _, handle := range handles {
			if err := c.nft.DelRule(&nft.Rule{Table: t, Chain: &nft.Chain{Table: t, Name: parent}, Handle: handle}); err != nil {
				c.Close()
				return err
			}
		}
	}
	for _, name := range names {
		c.nft.FlushChain(&nft.Chain{Table: t, Name: name})
		c.nft.DelChain(&nft.Chain{Table: t, Name: name})
	}
	return c.commit(ctx)
}
