package trace

import (
	"slices"
	"strings"

	"nomad-bridge-cni/internal/host/firewall/iptables"
)

// Ruleset is one family's iptables rules in one variant, parsed for the simulator.
type Ruleset struct {
	// Program is the command that edits these rules.
	Program string
	Variant iptables.Variant
	Listing iptables.Listing
	Rules   map[iptables.Chain][]Rule
}

// Rule is one rule of a chain. Spec is its text, as iptables-save prints it.
type Rule struct {
	Spec       string
	conditions []condition
	Target     string
	// final means -g, after which the chain does not go on.
	final bool
}

// NewRuleset parses the rules of a listing.
func NewRuleset(program string, variant iptables.Variant, listing iptables.Listing) *Ruleset {
	r := &Ruleset{program, variant, listing, map[iptables.Chain][]Rule{}}
	for chain, content := range listing {
		for _, spec := range content.Rules {
			r.Rules[chain] = append(r.Rules[chain], parseRule(spec))
		}
	}
	return r
}

// Fate is where a packet's way through a table ends.
type Fate struct {
	// Target is "" while the packet goes on.
	Target string
	Chain  iptables.Chain
	// Spec is the rule, or "" for the chain's policy.
	Spec string
	// Doubtful means that a rule on the way may have decided otherwise.
	Doubtful bool
}

// Dropped reports whether the packet goes no further.
func (f Fate) Dropped() bool { return f.Target == "DROP" || f.Target == "REJECT" }

// Follow sends a packet into a built-in chain, and returns it with its new marks.
func (r *Ruleset) Follow(chain iptables.Chain, p Packet) (Packet, Fate) {
	end := r.follow(chain, &p)
	return p, end
}

func (r *Ruleset) follow(chain iptables.Chain, p *Packet) Fate {
	var doubtful bool
	end := r.through(chain, p, &doubtful, true, 0)
	if end.Target == "" {
		end = Fate{Target: r.Listing[chain].Policy, Chain: chain}
	}
	end.Doubtful = doubtful
	return end
}

// through walks a chain. entered says that every jump on the way there was certain.
func (r *Ruleset) through(chain iptables.Chain, p *Packet, doubtful *bool, entered bool, depth int) Fate {
	const deepest = 32
	// Our own guard drops only what the conflist has asked it to, so that is no fault.
	if depth > deepest || chain.Name == "NOMAD-CNI-GUARD" {
		return Fate{}
	}
	// The rules in these chains name containers' addresses. If both of a packet's links are
	// known, the address that is unknown is that of a stranger, which none of them matches.
	onlyCertainMatches := strings.HasSuffix(chain.Name, "CNI-FORWARD") && p.In != "" && p.Out != ""
	for _, rule := range r.Rules[chain] {
		possible, certain := rule.matches(*p)
		if !possible || (onlyCertainMatches && !certain) {
			continue
		}
		if rule.setsMarks() {
			packet, conn := rule.marks(*p)
			p.remark(packet, conn, certain && entered && !*doubtful, r.Program+" chain "+chain.String())
		}
		end := Fate{Target: rule.Target, Chain: chain, Spec: rule.Spec}
		next := iptables.Chain{Table: chain.Table, Name: rule.Target}
		if _, jump := r.Listing[next]; jump {
			end = r.through(next, p, doubtful, entered && certain, depth+1)
			if end.Target == "" && rule.final {
				end.Target = "RETURN"
			}
		}
		switch {
		case !endsChain(end.Target):
		case !certain:
			*doubtful = *doubtful || !end.Dropped()
		case end.Target == "RETURN":
			return Fate{}
		default:
			return end
		}
	}
	return Fate{}
}

// endsChain reports whether a packet meets no further rule of the chain after this target.
func endsChain(target string) bool {
	switch target {
	case "ACCEPT", "DROP", "REJECT", "RETURN", "DNAT", "REDIRECT", "SNAT", "MASQUERADE", "NFQUEUE":
		return true
	}
	return false
}

// Jumps reports whether a rule of one chain of the nat table leads to another.
func (r *Ruleset) Jumps(from, to string) bool {
	return slices.ContainsFunc(r.Rules[iptables.Chain{Table: "nat", Name: from}], func(r Rule) bool { return r.Target == to })
}
