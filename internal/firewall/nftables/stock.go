package nftables

import (
	"fmt"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/model"

	nft "github.com/google/nftables"

	"nomad-bridge-cni/internal/firewall"
)

// removeStock queues the removal of rules that stock plugins wrote through
// their own nftables backends. Those carry the container's ID in a comment.
func (c *Conn) removeStock(report *firewall.Report, foreign []*nft.Chain, departures []model.Removal) error {
	departures = slices.DeleteFunc(slices.Clone(departures), func(d model.Removal) bool { return !d.Stock })
	for _, chain := range foreign {
		if len(departures) == 0 || (chain.Table.Name != "cni_hostport" && chain.Table.Name != "cni_plugins_masquerade") {
			continue
		}
		rules, err := c.nft.GetRules(chain.Table, chain)
		if err != nil {
			return fmt.Errorf("list %s: %w", chain.Table.Name, err)
		}
		for _, rule := range rules {
			comment := commentOf(rule)
			i := slices.IndexFunc(departures, func(d model.Removal) bool {
				return comment == d.Owner.ContainerID || isMasqueradeOf(comment, d)
			})
			if i < 0 {
				continue
			}
			report.Note(model.Stale, fmt.Sprintf("rule of %s in %s", departures[i].Owner.ContainerID, chain.Table.Name))
			if err := c.nft.DelRule(rule); err != nil {
				return err
			}
		}
	}
	return nil
}

// isMasqueradeOf reads "HASH-HASH, net: N, if: I, id: ID", which stock cuts at
// 128 bytes.
func isMasqueradeOf(comment string, d model.Removal) bool {
	const limit, leastID = 128, 12
	head, id, _ := strings.Cut(comment, ", id: ")
	cut := len(comment) >= limit && len(id) >= leastID && strings.HasPrefix(d.Owner.ContainerID, id)
	return strings.Contains(head, ", net: "+d.Owner.Network+", ") && (id == d.Owner.ContainerID || cut)
}
