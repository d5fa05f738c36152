package iptables

import (
	"bytes"
	"encoding/binary"
	"net"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// spell returns the nft variant's rules as iptables-save would print them. It knows
// only what we and the stock plugins write in built-in chains and in the filter
// table, and fails on anything else. Of a built-in chain it takes just the jumps to
// those programs' chains, since nothing else there concerns us. In the filter table
// it matters where they stand, so any other rule is there too, as a sketch.
func spell(chain Chain, rules []nft.KernelRule, family model.Family) (specs []string, ok bool) {
	builtin := slices.Contains([]string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"}, chain.Name)
	for _, rule := range rules {
		s := speller{family: family, unknown: rule.Comment != ""}
		if !builtin || bytes.Contains(rule.Exprs, []byte("CNI-")) {
			s.options = map[string]string{}
			for _, expr := range rule.Exprs.All() {
				s.take(expr.Get(unix.NFTA_EXPR_NAME).Text(), expr.Get(unix.NFTA_EXPR_DATA))
			}
		}
		leadsToCNI := strings.HasPrefix(strings.TrimPrefix(s.target, "NOMAD-"), "CNI-")
		foreign := builtin && !leadsToCNI
		switch {
		case foreign && chain != filterForward:
		case foreign:
			specs = append(specs, sketch(rule, family))
		case s.unknown || s.target == "":
			return nil, false
		default:
			specs = append(specs, s.String())
		}
	}
	return specs, true
}

// speller gathers one rule from its expressions.
type speller struct {
	family model.Family
	// loaded is the option whose value the next comparison gives, under mask if any.
	loaded  string
	mask    net.IPMask
	options map[string]string
	matches []string
	target  string
	unknown bool
}

// The options that stand for loads from the network header, and of meta keys.
var (
	addrOptions = map[model.Family]map[uint64]string{model.IPv4: {12: "-s", 16: "-d"}, model.IPv6: {8: "-s", 24: "-d"}}
	linkOptions = map[uint64]string{unix.NFT_META_IIFNAME: "-i", unix.NFT_META_OIFNAME: "-o"}
)

// take adds one expression to the rule.
func (s *speller) take(name string, data nft.Attrs) {
	known := false
	switch name {
	case "counter":
		known = true
	case "payload":
		s.loaded = addrOptions[s.family][data.Get(unix.NFTA_PAYLOAD_OFFSET).Number()]
		s.mask = nil
		known = s.loaded != "" && data.Get(unix.NFTA_PAYLOAD_BASE).Number() == unix.NFT_PAYLOAD_NETWORK_HEADER
	case "meta":
		s.loaded = linkOptions[data.Get(unix.NFTA_META_KEY).Number()]
		s.mask = nil
		known = s.loaded != ""
	case "bitwise":
		s.mask = net.IPMask(data.Get(unix.NFTA_BITWISE_MASK).Get(unix.NFTA_DATA_VALUE))
		known = len(s.mask) > 0
	case "cmp":
		s.options[s.loaded], known = s.value(data.Get(unix.NFTA_CMP_DATA).Get(unix.NFTA_DATA_VALUE))
		known = known && data.Get(unix.NFTA_CMP_OP).Number() == unix.NFT_CMP_EQ
	case "match":
		match := spellMatch(data.Get(unix.NFTA_MATCH_NAME).Text(), data.Get(unix.NFTA_MATCH_INFO))
		s.matches = append(s.matches, match)
		known = match != ""
	case "immediate":
		var goTo bool
		s.target, goTo = verdictOf(data)
		known = s.target != "" && !goTo
	}
	s.unknown = s.unknown || !known
}

// value spells what the loaded field is compared with. A comparison that is shorter
// than the field is a prefix of an address, or a wildcard for a link.
func (s *speller) value(data nft.Attrs) (text string, known bool) {
	if s.loaded == "-i" || s.loaded == "-o" {
		return data.Text(), len(data.Text()) < len(data) && s.mask == nil
	}
	bits := 8 * len(data)
	if s.mask != nil {
		bits, _ = s.mask.Size()
	}
	octets := s.family.Unspecified().AsSlice()
	copy(octets, data)
	addr, _ := netip.AddrFromSlice(octets)
	return netip.PrefixFrom(addr, bits).String(), bits > 0 && bits <= addr.BitLen()
}

func (s *speller) String() string {
	var words []string
	for _, option := range []string{"-s", "-d", "-i", "-o"} {
		if value, ok := s.options[option]; ok {
			words = append(words, option, value)
		}
	}
	return strings.Join(slices.Concat(words, s.matches, []string{"-j", s.target}), " ")
}

// connStates spells the state_mask of a conntrack match.
var connStates = map[uint16]string{0x06: "RELATED,ESTABLISHED", 0x80: "DNAT", 0x86: "RELATED,ESTABLISHED,DNAT"}

// spellMatch returns "" for a match that it does not know.
func spellMatch(name string, info nft.Attrs) string {
	field := func(offset int) uint16 { return binary.NativeEndian.Uint16(info[offset:]) }
	switch name {
	case "comment":
		if strings.Contains(info.Text(), " ") { // a single word would go unquoted
			return commentSpec(info.Text())
		}
	case "addrtype":
		const source, dest, flags, size = 0, 2, 4, 8 // struct xt_addrtype_info_v1
		if len(info) != size {
			return ""
		}
		toLocal := field(source) == 0 && field(dest) == 1<<unix.RTN_LOCAL
		if toLocal && info[flags:].Number() == 0 {
			return "-m addrtype --dst-type LOCAL"
		}
	case "conntrack":
		const matchFlags, invertFlags, stateMask, size = 146, 148, 150, 162 // struct xt_conntrack_mtinfo3
		const stateAlone = 1
		if len(info) < size {
			return ""
		}
		onlyState := field(matchFlags) == stateAlone && field(invertFlags) == 0
		states := connStates[field(stateMask)]
		if onlyState && states != "" {
			return "-m conntrack --ctstate " + states
		}
	}
	return ""
}
