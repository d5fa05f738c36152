package nftables

import (
	"maps"
	"slices"

	"nomad-bridge-cni/internal/model"

	nft "github.com/google/nftables"
	"github.com/google/nftables/userdata"

	"nomad-bridge-cni/internal/firewall"
)

// listing is our table as the kernel has it.
type listing struct {
	exists bool
	// whole means that the table is active and has all its chains and maps.
	whole    bool
	rules    map[string][]*nft.Rule
	elements elements
	// foreign lists the chains of all other tables.
	foreign []*nft.Chain
}

func ours(t *nft.Table) bool { return t.Name == table.Name && t.Family == table.Family }

func dormant(t *nft.Table) bool {
	const flag = 1 | 1<<24 // the library leaves the flags in network order
	return t.Flags&flag != 0
}

func (c *Conn) list() (l listing, err error) {
	l.rules, l.elements = map[string][]*nft.Rule{}, elements{}
	tables, err := c.nft.ListTables()
	if err != nil || len(tables) == 0 {
		return l, err
	}
	all, err := c.nft.ListChains()
	if err != nil {
		return l, err
	}
	for _, have := range all {
		if !ours(have.Table) {
			l.foreign = append(l.foreign, have)
		} else if slices.ContainsFunc(chains, func(want chain) bool { return want.matches(have) }) {
			if l.rules[have.Name], err = c.nft.GetRules(table, have); err != nil {
				return l, err
			}
		}
	}
	at := slices.IndexFunc(tables, ours)
	if l.exists = at >= 0; !l.exists {
		return l, nil
	}
	sets, err := c.nft.GetSets(table)
	if err != nil {
		return l, err
	}
	l.whole = !dormant(tables[at]) && len(l.rules) == len(chains)
	for _, m := range portMaps {
		if !slices.ContainsFunc(sets, func(s *nft.Set) bool { return s.Name == m.name }) {
			l.whole = false
			continue
		}
		found, err := c.nft.GetSetElements(m.set())
		if err != nil {
			return l, err
		}
		for _, element := range found {
			socket, to, ok := m.decode(element)
			if l.whole = l.whole && ok; ok {
				l.elements[socket] = to
			}
		}
	}
	return l, nil
}

// HasTable reports whether there is an inet table of that name.
func (c *Conn) HasTable(name string) bool {
	if c.open() != nil {
		return false
	}
	_, err := c.nft.ListTableOfFamily(name, nft.TableFamilyINet)
	return err == nil
}

func commentOf(rule *nft.Rule) string {
	comment, _ := userdata.GetString(rule.UserData, userdata.TypeComment)
	return comment
}

func (l listing) servesOrphans(report *firewall.Report, want model.Rules) bool {
	return slices.ContainsFunc(slices.Concat(slices.Collect(maps.Values(l.rules))...), func(rule *nft.Rule) bool {
		return report.KeepOrphan(want, model.NFTables, firewall.SubnetOf(commentOf(rule)))
	})
}
