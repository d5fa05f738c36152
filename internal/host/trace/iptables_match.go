package trace

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"nomad-bridge-cni/internal/host/firewall/iptables"
)

// condition is one option of a rule that a packet must match.
type condition struct {
	option, value string
	negated       bool
}

func parseRule(spec string) Rule {
	r := Rule{Spec: spec}
	args := iptables.Split(spec)
	negated := false
	module := ""
	for i := 0; i < len(args); i++ {
		option := args[i]
		if option == "!" {
			negated = true
			continue
		}
		value := ""
		if i+1 < len(args) && isValueOf(option, args[i+1]) {
			i++
			value = args[i]
		}
		switch {
		case option == "-j" || option == "-g":
			r.Target = value
			r.final = option == "-g"
			return r // The remaining options belong to the target.
		case option == "--comment":
		case option == "-m" && isKnownModule(value):
			module = value
		case option == "--mark":
			// Both "mark" and "connmark" have this option, so the condition is named for the module.
			r.conditions = append(r.conditions, condition{module, value, negated})
		default:
			r.conditions = append(r.conditions, condition{option, value, negated})
		}
		negated = false
	}
	return r
}

// isValueOf reports whether the word after an option is its value. A comment can be any text.
func isValueOf(option, next string) bool {
	return option == "--comment" || (!strings.HasPrefix(next, "-") && next != "!")
}

// isKnownModule reports whether a match module does no more than its options say. Any other
// becomes a condition that may or may not hold.
func isKnownModule(name string) bool {
	switch name {
	case "comment", "conntrack", "state", "tcp", "udp", "sctp", "multiport", "addrtype", "icmp", "icmp6", "mark", "connmark":
		return true
	}
	return false
}

// matches reports whether the rule can apply to a packet, and whether that answer is certain.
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

// test ignores the negation. If known is false, holds means nothing.
func (c condition) test(p Packet) (holds, known bool) {
	among := func(word string) bool { return slices.Contains(strings.Split(c.value, ","), word) }
	switch c.option {
	case "-s":
		return inPrefix(p.Src, c.value)
	case "-d":
		// A destination that is unknown is never a loopback address.
		prefix, _ := netip.ParsePrefix(c.value)
		if !p.Dst.IsValid() && prefix.Addr().IsLoopback() {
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
		translated := (p.Mapped && among("DNAT")) || (p.wasMasqueraded() && among("SNAT"))
		return (!p.reply && among("NEW")) || (p.reply && among("ESTABLISHED")) || translated, true
	case "--ctstatus":
		return false, c.value == "ASSURED" // Neither a first packet nor its reply is.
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
