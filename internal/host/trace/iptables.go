package trace

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"nomad-bridge-cni/internal/host/firewall/iptables"
)

// Ruleset is one family's iptables rules in one variant, ready to have packets
// sent through them on paper.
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

type condition struct {
	option, value string
	negated       bool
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

func parseRule(spec string) Rule {
	r, args, negated, module := Rule{Spec: spec}, iptables.Split(spec), false, ""
	for i := 0; i < len(args); i++ {
		option, value := args[i], ""
		if option == "!" {
			negated = true
			continue
		}
		if i+1 < len(args) && (option == "--comment" || (!strings.HasPrefix(args[i+1], "-") && args[i+1] != "!")) {
			i++
			value = args[i]
		}
		switch {
		case option == "-j" || option == "-g":
			r.Target, r.final = value, option == "-g"
			return r // the rest is the target's
		case option == "--comment":
		case option == "-m" && slices.Contains([]string{"comment", "conntrack", "state", "tcp", "udp", "sctp", "multiport", "addrtype",
			"icmp", "icmp6", "mark", "connmark"}, value):
			module = value
		case option == "--mark": // two modules have this option
			r.conditions = append(r.conditions, condition{module, value, negated})
		default:
			r.conditions = append(r.conditions, condition{option, value, negated})
		}
		negated = false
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
	// What our own guard drops, the conflist has asked for.
	if depth > deepest || chain.Name == "NOMAD-CNI-GUARD" {
		return Fate{}
	}
	for _, rule := range r.Rules[chain] {
		possible, certain := rule.matches(*p)
		// These chains name containers' addresses, and a packet's unknown end is none.
		if !possible || (!certain && strings.HasSuffix(chain.Name, "CNI-FORWARD") && p.In != "" && p.Out != "") {
			continue
		}
		if rule.setsMarks() {
			packet, conn := rule.marks(*p)
			p.remark(packet, conn, certain && entered && !*doubtful, r.Program+" chain "+chain.String())
		}
		end, next := Fate{Target: rule.Target, Chain: chain, Spec: rule.Spec}, iptables.Chain{Table: chain.Table, Name: rule.Target}
		if _, jump := r.Listing[next]; jump {
			if end = r.through(next, p, doubtful, entered && certain, depth+1); end.Target == "" && rule.final {
				end.Target = "RETURN"
			}
		}
		switch {
		case !slices.Contains([]string{"ACCEPT", "DROP", "REJECT", "RETURN", "DNAT", "REDIRECT", "SNAT", "MASQUERADE", "NFQUEUE"}, end.Target):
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

func (r Rule) matches(p Packet) (possible, certain bool) {
	certain = true
	for _, c := range r.conditions {
		holds, known := c.test(p)
		if known && holds == c.negated {
			return false, true
		}
		certain = certain && known
	}
	return true, certain
}

func (c condition) test(p Packet) (holds, known bool) {
	among := func(word string) bool { return slices.Contains(strings.Split(c.value, ","), word) }
	switch c.option {
	case "-s":
		return inPrefix(p.Src, c.value)
	case "-d":
		if prefix, _ := netip.ParsePrefix(c.value); !p.Dst.IsValid() && prefix.Addr().IsLoopback() {
			return false, true
		}
		return inPrefix(p.Dst, c.value)
	case "-i":
		if p.FromHost {
			return c.value == "+", true
		}
		return onLink(p.In, c.value)
	case "-o":
		return onLink(p.Out, c.value)
	case "-p":
		number, names := p.protocol()
		return slices.Contains(names, c.value) || c.value == strconv.Itoa(int(number)), true
	case "--icmp-type", "--icmpv6-type":
		return c.value == "any" || c.value == strconv.Itoa(int(p.echoType())), true
	case "mark":
		return p.Mark.is(c.value)
	case "connmark":
		return p.ConnMark.is(c.value)
	case "--dport", "--dports":
		return inPorts(p.Port, c.value), p.Port != 0
	case "--ctorigdstport":
		return inPorts(p.hostPort, c.value), p.hostPort != 0
	case "--ctstate", "--state":
		if p.Untracked {
			return among("UNTRACKED"), true
		}
		return (!p.reply && among("NEW")) || (p.reply && among("ESTABLISHED")) || (p.Mapped && among("DNAT")), true
	case "--ctdir":
		return (c.value == "REPLY") == p.reply, true
	case "--src-type":
		return among("LOCAL"), p.FromHost
	case "--dst-type":
		return among("LOCAL"), p.ToHost
	}
	return false, false
}

func inPrefix(addr netip.Addr, text string) (holds, known bool) {
	prefix, err := netip.ParsePrefix(text)
	return prefix.Contains(addr), err == nil && addr.IsValid()
}

func onLink(link, pattern string) (holds, known bool) {
	prefix, wildcard := strings.CutSuffix(pattern, "+")
	return link == pattern || (wildcard && strings.HasPrefix(link, prefix)), link != ""
}

func inPorts(port uint16, list string) bool {
	for item := range strings.SplitSeq(list, ",") {
		from, to, span := strings.Cut(item, ":")
		first, _ := strconv.Atoi(from)
		last := first
		if span {
			last, _ = strconv.Atoi(to)
		}
		if first <= int(port) && int(port) <= last {
			return true
		}
	}
	return false
}

// Jumps reports whether a rule of one chain of the nat table leads to another.
func (r *Ruleset) Jumps(from, to string) bool {
	return slices.ContainsFunc(r.Rules[iptables.Chain{Table: "nat", Name: from}], func(r Rule) bool { return r.Target == to })
}
