package nftables

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/google/nftables"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// stockChain is a chain in which the nftables backend of a stock plugin puts containers' rules.
type stockChain struct {
	table nft.TableID
	name  string
}

func stockChains() []stockChain {
	list := []stockChain{{nft.Inet("cni_plugins_masquerade"), "masq_checks"}}
	for _, family := range []nftables.TableFamily{nftables.TableFamilyIPv4, nftables.TableFamilyIPv6} {
		for _, name := range []string{"hostports", "hostip_hostports", "masquerading"} {
			list = append(list, stockChain{nft.TableID{Family: family, Name: "cni_hostport"}, name})
		}
	}
	return list
}

// stockDeletions finds the stock rules of the removed containers, which carry the container's
// ID in a comment, and notes them in report.
func (s Backend) stockDeletions(ctx context.Context, report *firewall.Findings, removals []model.Removal) ([]nft.Difference, error) {
	removals = slices.DeleteFunc(slices.Clone(removals), func(r model.Removal) bool { return !r.Stock })
	if len(removals) == 0 {
		return nil, nil
	}
	var deletions []nft.Difference
	for _, c := range stockChains() {
		rules, err := s.Conn.Rules(ctx, c.table, c.name)
		if err != nil {
			return nil, fmt.Errorf("table %s: %w", c.table.Name, err)
		}
		for _, rule := range rules {
			at := slices.IndexFunc(removals, func(r model.Removal) bool {
				return rule.Comment == r.Owner.ContainerID || isMasqueradeOf(rule.Comment, r)
			})
			if at >= 0 {
				report.Note(model.Stale, fmt.Sprintf("rule of %s in %s", removals[at].Owner.ContainerID, c.table.Name))
				deletions = append(deletions, nft.RuleDeletion(c.table, c.name, rule.Handle))
			}
		}
	}
	return deletions, nil
}

// isMasqueradeOf reads the comment "HASH-HASH, net: N, if: I, id: ID", which the stock plugins
// cut off at 128 bytes.
func isMasqueradeOf(comment string, r model.Removal) bool {
	const limit, shortestID = 128, 12
	head, id, _ := strings.Cut(comment, ", id: ")
	cutOff := len(comment) >= limit && len(id) >= shortestID && strings.HasPrefix(r.Owner.ContainerID, id)
	sameContainer := id == r.Owner.ContainerID || cutOff
	return sameContainer && strings.Contains(head, ", net: "+r.Owner.Network+", ")
}
