package doctor

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"nomad-bridge-cni/internal/firewall/iptables"
	"nomad-bridge-cni/internal/firewall/nftables"
)

// ruleset is one family's iptables rules in one variant, ready to have packets
// sent through them on paper.
type ruleset struct {
	// program is the command that edits these rules.
	program string
	variant iptables.Variant
	listing iptables.Listing
	parsed  map[iptables.Chain][]rule
}

type rule struct {
	spec       string
	conditions []condition
	target     string
	// final means -g, after which the chain does not go on.
	final bool
}

type condition struct {
	option, value string
	negated       bool
}

func newRuleset(program string, variant iptables.Variant, listing iptables.Listing) *ruleset {
	r := &ruleset{program, variant, listing, map[iptables.Chain][]rule{}}
	for chain, content := range listing {
		for _, spec := range content.Rules {
			r.parsed[chain] = append(r.parsed[chain], parseRule(spec))
		}
	}
	return r
}

func parseRule(spec string) rule {
	r, args, negated := rule{spec: spec}, iptables.Split(spec), false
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
			r.target, r.final = value, option == "-g"
			return r // the rest is the target's
		case option == "--comment":
		case option == "-m" && slices.Contains([]string{"comment", "conntrack", "state", "tcp", "udp", "sctp", "multiport", "addrtype"}, value):
		default:
			r.conditions = append(r.conditions, condition{option, value, negated})
		}
		negated = false
	}
	return r
}

// fate is where a packet's way through a table ends.
type fate struct {
	// target is "" while the packet goes on.
	target string
	chain  iptables.Chain
	// spec is the rule, or "" for the chain's policy.
	spec string
	// doubtful means that a rule on the way may have decided otherwise.
	doubtful bool
}

func (f fate) dropped() bool { return f.target == "DROP" || f.target == "REJECT" }

// follow sends a packet into a built-in chain. One with no Out, no Src and no
// translation is a client's, for the host itself.
func (r *ruleset) follow(chain iptables.Chain, p nftables.Packet) fate {
	var doubtful bool
	end := r.through(chain, p, &doubtful, 0)
	if end.target == "" {
		end = fate{target: r.listing[chain].Policy, chain: chain}
	}
	end.doubtful = doubtful
	return end
}

func (r *ruleset) through(chain iptables.Chain, p nftables.Packet, doubtful *bool, depth int) fate {
	const deepest = 32
	// What our own guard drops, the conflist has asked for.
	if depth > deepest || chain.Name == "NOMAD-CNI-GUARD" {
		return fate{}
	}
	for _, rule := range r.parsed[chain] {
		possible, certain := rule.matches(p)
		// These chains name containers' addresses, and a packet's unknown end is none.
		if !possible || (!certain && strings.HasSuffix(chain.Name, "CNI-FORWARD") && p.In != "" && p.Out != "") {
			continue
		}
		end, next := fate{target: rule.target, chain: chain, spec: rule.spec}, iptables.Chain{Table: chain.Table, Name: rule.target}
		if _, jump := r.listing[next]; jump {
			if end = r.through(next, p, doubtful, depth+1); end.target == "" && rule.final {
				end.target = "RETURN"
			}
		}
		switch {
		case !slices.Contains([]string{"ACCEPT", "DROP", "REJECT", "RETURN", "DNAT", "REDIRECT", "NFQUEUE"}, end.target):
		case !certain:
			*doubtful = *doubtful || !end.dropped()
		case end.target == "RETURN":
			return fate{}
		default:
			return end
		}
	}
	return fate{}
}

func (r rule) matches(p nftables.Packet) (possible, certain bool) {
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

func (c condition) test(p nftables.Packet) (holds, known bool) {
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
		return onLink(p.In, c.value)
	case "-o":
		return onLink(p.Out, c.value)
	case "-p":
		return c.value == string(p.Protocol) || c.value == strconv.Itoa(int(p.Protocol.Number())), true
	case "--dport", "--dports":
		return inPorts(p.Port, c.value), true
	case "--ctstate", "--state":
		return among("NEW") || (p.Mapped && among("DNAT")), true
	case "--ctdir":
		return c.value == "ORIGINAL", true
	case "--dst-type":
		return among("LOCAL"), p.Out == "" && !p.Mapped && !p.Src.IsValid()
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
