package trace

import (
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"nomad-bridge-cni/internal/host/firewall/iptables"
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

// on returns the chains on a stage's hook: with nat those that translate addresses, and without
// it the others. It leaves out the built-in chain of each table in listed. Those are followed as
// iptables-nft lists them, since nftables shows many of their matches only as opaque data.
func (f *Foreign) on(stage Stage, nat, ipv6 bool, listed []string) (bases []*nftables.Chain) {
	if f == nil {
		return nil
	}
	family := familyOf(ipv6)
	for _, base := range f.chains {
		t := base.Table
		onHook := base.Hooknum != nil && uint32(*base.Hooknum) == stage.hook && base.Priority != nil
		translates := base.Type == nftables.ChainTypeNAT
		if !onHook || translates != nat {
			continue
		}
		listedByIPTables := t.Family == family && base.Name == stage.chain && slices.Contains(listed, t.Name)
		if !listedByIPTables && (t.Family == family || t.Family == nftables.TableFamilyINet) {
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
		end, chain := w.chain(base.Name, true, 0)
		if end == translated && int(*base.Priority) <= priority {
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
// It borrows a verdict that no rule can have.
const translated = expr.VerdictStolen

// walk is one packet's way through one table.
type walk struct {
	*Foreign
	table    *nftables.Table
	packet   *Packet
	doubtful bool
}

// chain walks a chain, and returns the verdict that ends the packet's way, with the chain that
// gave it. If there is none, the verdict is continue. entered says
// that every jump on the way there was certain.
func (w *walk) chain(name string, entered bool, depth int) (end expr.VerdictKind, where string) {
	const deepest = 16 // This is the kernel's own limit.
	if depth > deepest {
		return expr.VerdictContinue, ""
	}
	for _, rule := range w.rulesOf(name) {
		verdict, certain := w.evaluate(rule.Exprs, name, entered && !w.doubtful)
		end, where = verdict.Kind, name
		if end == expr.VerdictJump || end == expr.VerdictGoto {
			end, where = w.chain(verdict.Chain, entered && certain, depth+1)
			if end == expr.VerdictContinue && verdict.Kind == expr.VerdictGoto {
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
