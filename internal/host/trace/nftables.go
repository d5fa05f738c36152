package trace

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"

	backend "nomad-bridge-cni/internal/host/firewall/nftables"
	"nomad-bridge-cni/internal/linux/nft"
)

// Foreign is the other programs' tables. It reads each chain and set once.
type Foreign struct {
	conn *nftables.Conn
	// readRules uses a connection of its own, which closeRules ends.
	readRules  func(*nftables.Table, string) ([]nft.KernelRule, error)
	closeRules func()
	chains     []*nftables.Chain
	rules      map[string][]*nftables.Rule
	elements   map[string][]nftables.SetElement
	err        error
}

// OpenForeign starts to read the other tables, over a connection that Close ends.
func OpenForeign(ctx context.Context) (*Foreign, error) {
	const ioTimeout = 20 * time.Second
	f := &Foreign{rules: map[string][]*nftables.Rule{}, elements: map[string][]nftables.SetElement{}}
	var raw nft.Conn
	f.readRules = func(t *nftables.Table, chain string) ([]nft.KernelRule, error) {
		return raw.Rules(ctx, nft.TableID{Family: t.Family, Name: t.Name}, chain)
	}
	f.closeRules = raw.Close
	var err error
	f.conn, err = nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(socket *netlink.Conn) error {
		return socket.SetDeadline(time.Now().Add(ioTimeout))
	}))
	if err != nil {
		return nil, fmt.Errorf("open nftables: %w", err)
	}
	chains, chainsErr := f.conn.ListChains()
	tables, tablesErr := f.conn.ListTables()
	if err := cmp.Or(chainsErr, tablesErr); err != nil {
		f.Close()
		return nil, fmt.Errorf("list nftables: %w", err)
	}
	const dormant = 1 | 1<<24 // The library leaves the flags in network order.
	f.chains = slices.DeleteFunc(chains, func(chain *nftables.Chain) bool {
		name := nameOf(chain.Table)
		ours := strings.HasPrefix(chain.Table.Name, backend.TableName)
		return ours || slices.ContainsFunc(tables, func(t *nftables.Table) bool { return nameOf(t) == name && t.Flags&dormant != 0 })
	})
	return f, nil
}

// Close ends the connection. It accepts nil.
func (f *Foreign) Close() {
	if f != nil {
		_ = f.conn.CloseLasting()
		f.closeRules()
	}
}

func nameOf(t *nftables.Table) string {
	switch t.Family {
	case nftables.TableFamilyIPv4:
		return "ip " + t.Name
	case nftables.TableFamilyIPv6:
		return "ip6 " + t.Name
	case nftables.TableFamilyINet:
		return "inet " + t.Name
	default:
		return fmt.Sprint(t.Family, " ", t.Name)
	}
}

// Err returns why some rules could not be read. It accepts nil.
func (f *Foreign) Err() error {
	if f == nil {
		return nil
	}
	return f.err
}

func (w *walk) rulesOf(chain string) []*nftables.Rule {
	key := nameOf(w.table) + " " + chain
	if _, read := w.rules[key]; !read && w.err == nil {
		rules, err := w.readRules(w.table, chain)
		w.rules[key] = nil
		if err != nil {
			w.err = fmt.Errorf("list chain %s: %w", key, err)
		}
		for _, rule := range rules {
			w.rules[key] = append(w.rules[key], decodeRule(w.table.Family, rule))
		}
	}
	return w.rules[key]
}

func (w *walk) elementsOf(set string) []nftables.SetElement {
	key := nameOf(w.table) + " " + set
	if _, read := w.elements[key]; !read && w.err == nil {
		elements, err := w.conn.GetSetElements(&nftables.Set{Name: set, Table: w.table})
		w.elements[key] = elements
		if err != nil {
			w.err = fmt.Errorf("list set %s: %w", key, err)
		}
	}
	return w.elements[key]
}

// Jump is a rule that leads to another chain.
type Jump struct {
	Chain  string
	Handle uint64
}

// Subtree returns the name that nft has for an iptables table, those of its chains that
// selects accepts, and the rules by which other chains lead to them. It accepts nil.
func (f *Foreign) Subtree(ipv6 bool, name string, selects func(chain string) bool) (table string, chains []string, jumps []Jump) {
	if f == nil {
		return "", nil, nil
	}
	w := &walk{Foreign: f, table: &nftables.Table{Name: name, Family: familyOf(ipv6)}}
	table = nameOf(w.table)
	var others []string
	for _, chain := range f.chains {
		switch {
		case nameOf(chain.Table) != table:
		case selects(chain.Name):
			chains = append(chains, chain.Name)
		default:
			others = append(others, chain.Name)
		}
	}
	for _, chain := range others {
		for _, rule := range w.rulesOf(chain) {
			if slices.ContainsFunc(rule.Exprs, func(e expr.Any) bool {
				verdict, ok := e.(*expr.Verdict)
				return ok && slices.Contains(chains, verdict.Chain)
			}) {
				jumps = append(jumps, Jump{chain, rule.Handle})
			}
		}
	}
	return table, chains, jumps
}

func familyOf(ipv6 bool) nftables.TableFamily {
	if ipv6 {
		return nftables.TableFamilyIPv6
	}
	return nftables.TableFamilyIPv4
}
