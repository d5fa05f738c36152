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

	"nomad-bridge-cni/internal/host/firewall/iptables"
	backend "nomad-bridge-cni/internal/host/firewall/nftables"
	"nomad-bridge-cni/internal/linux/nft"
)

// Drop is a place where another table ends a packet. An accept in our own table
// cannot prevent that.
type Drop struct {
	// Table is as nft names it, with its family. Base is the chain on the hook.
	Table, Base string
	// Chain holds the rule, or is Base if ByPolicy.
	Chain    string
	ByPolicy bool
	// Doubtful means that a rule on the way may have let the packet pass.
	Doubtful bool
}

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
	const dormant = 1 | 1<<24 // the library leaves the flags in network order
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

// on returns the chains on a stage's hook that translate addresses, or else the others.
// It leaves out the built-in chain of the tables in listed: iptables-nft spells their
// matches better.
func (f *Foreign) on(stage Stage, nat, ipv6 bool, listed []string) (bases []*nftables.Chain) {
	if f == nil {
		return nil
	}
	family := familyOf(ipv6)
	for _, base := range f.chains {
		t := base.Table
		if base.Hooknum == nil || uint32(*base.Hooknum) != stage.hook || base.Priority == nil || (base.Type == nftables.ChainTypeNAT) != nat {
			continue
		}
		spelled := t.Family == family && base.Name == stage.chain && slices.Contains(listed, t.Name)
		if !spelled && (t.Family == family || t.Family == nftables.TableFamilyINet) {
			bases = append(bases, base)
		}
	}
	return bases
}

// follow sends a packet into a chain on a hook.
func (f *Foreign) follow(base *nftables.Chain, p *Packet) (drop Drop, dropped bool) {
	w := &walk{Foreign: f, table: base.Table, packet: p}
	end, chain := w.chain(base.Name, true, 0)
	byPolicy := end == expr.VerdictContinue && base.Policy != nil && *base.Policy == nftables.ChainPolicyDrop
	if byPolicy {
		chain = base.Name
	}
	return Drop{nameOf(base.Table), base.Name, chain, byPolicy, w.doubtful}, byPolicy || end == expr.VerdictDrop
}

// Translator names a native chain that is certain to give the host's own packet another
// destination, among those of at most a priority. It returns "" if there is none.
func (f Firewall) Translator(p Packet, priority int) string {
	for _, base := range f.nativeNATChains(Output, p.IPv6) {
		w := &walk{Foreign: f.Foreign, table: base.Table, packet: &p}
		if end, chain := w.chain(base.Name, true, 0); end == translated && int(*base.Priority) <= priority {
			return "chain " + chain + " of nftables table " + nameOf(base.Table)
		}
	}
	return ""
}

// nativeNATChains returns the chains on a stage's hook that translate addresses, less
// the one that iptables-nft has listed.
func (f Firewall) nativeNATChains(stage Stage, ipv6 bool) []*nftables.Chain {
	var listed []string
	for _, r := range []*Ruleset{f.Current, f.Other} {
		_, has := r.Listing[iptables.Chain{Table: "nat", Name: stage.chain}]
		if has && r.Variant == iptables.NFT && !r.Listing.Illegible("nat") {
			listed = []string{"nat"}
		}
	}
	return f.Foreign.on(stage, true, ipv6, listed)
}

// translated stands for the end of a packet's walk at a statement that changes an address.
// No rule has this verdict.
const translated = expr.VerdictStolen

// walk is one packet's way through one table.
type walk struct {
	*Foreign
	table    *nftables.Table
	packet   *Packet
	doubtful bool
}

// chain returns accept or drop with the chain that said so, or continue. entered says
// that every jump on the way there was certain.
func (w *walk) chain(name string, entered bool, depth int) (end expr.VerdictKind, where string) {
	const deepest = 16 // the kernel's own limit
	if depth > deepest {
		return expr.VerdictContinue, ""
	}
	for _, rule := range w.rulesOf(name) {
		verdict, certain := w.evaluate(rule.Exprs, name, entered && !w.doubtful)
		end, where = verdict.Kind, name
		if end == expr.VerdictJump || end == expr.VerdictGoto {
			if end, where = w.chain(verdict.Chain, entered && certain, depth+1); end == expr.VerdictContinue && verdict.Kind == expr.VerdictGoto {
				end = expr.VerdictReturn
			}
		}
		switch {
		case end == expr.VerdictContinue:
		case !certain:
			w.doubtful = w.doubtful || end != expr.VerdictDrop
		case end == expr.VerdictReturn:
			return expr.VerdictContinue, ""
		default:
			return end, where
		}
	}
	return expr.VerdictContinue, ""
}

func (w *walk) rulesOf(chain string) []*nftables.Rule {
	key := nameOf(w.table) + " " + chain
	if _, read := w.rules[key]; !read && w.err == nil {
		rules, err := w.readRules(w.table, chain)
		if w.rules[key] = nil; err != nil {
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
		if w.elements[key] = elements; err != nil {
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
