package iptables

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"strings"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/firewall/nftables"
	"nomad-bridge-cni/internal/model"
)

// spellJumps returns, as iptables-save would print them, the rules that jump to a
// chain of ours or of a stock plugin. Nothing else in a built-in chain concerns us.
// It knows only the matches that we and those plugins write, and fails on others.
func spellJumps(rules []nftables.KernelRule, family model.Family) (specs []string, ok bool) {
	for _, rule := range rules {
		if !bytes.Contains(rule.Exprs, []byte("CNI-")) {
			continue
		}
		spec, known := spellRule(rule.Exprs, family)
		if chain := target(spec); !strings.HasPrefix(chain, "CNI-") && !strings.HasPrefix(chain, "NOMAD-CNI-") {
			continue
		}
		if !known || rule.Comment != "" {
			return nil, false
		}
		specs = append(specs, spec)
	}
	return specs, true
}

// spellRule leaves out the expressions that it does not know, and says if it knew all.
func spellRule(exprs nftables.Attrs, family model.Family) (spec string, known bool) {
	sourceOffset := uint64(12)
	if family == model.IPv6 {
		sourceOffset = 8
	}
	var words []string
	known = true
	for _, expr := range exprs.All() {
		data, word := expr.Get(unix.NFTA_EXPR_DATA), ""
		switch expr.Get(unix.NFTA_EXPR_NAME).Text() {
		case "counter":
			continue
		case "payload":
			if data.Get(unix.NFTA_PAYLOAD_BASE).Number() == unix.NFT_PAYLOAD_NETWORK_HEADER && data.Get(unix.NFTA_PAYLOAD_OFFSET).Number() == sourceOffset {
				word = "-s"
			}
		case "cmp":
			addr, _ := netip.AddrFromSlice(data.Get(unix.NFTA_CMP_DATA).Get(unix.NFTA_DATA_VALUE))
			if data.Get(unix.NFTA_CMP_OP).Number() == unix.NFT_CMP_EQ && addr.BitLen() == family.Unspecified().BitLen() {
				word = netip.PrefixFrom(addr, addr.BitLen()).String()
			}
		case "match":
			word = spellMatch(data.Get(unix.NFTA_MATCH_NAME).Text(), data.Get(unix.NFTA_MATCH_INFO))
		case "immediate":
			verdict := data.Get(unix.NFTA_IMMEDIATE_DATA).Get(unix.NFTA_DATA_VERDICT)
			if int32(verdict.Get(unix.NFTA_VERDICT_CODE).Number()) == unix.NFT_JUMP {
				word = "-j " + verdict.Get(unix.NFTA_VERDICT_CHAIN).Text()
			}
		}
		words, known = append(words, word), known && word != ""
	}
	return strings.Join(words, " "), known
}

// toLocal is the struct xt_addrtype_info_v1 of --dst-type LOCAL.
var toLocal = append(binary.NativeEndian.AppendUint16([]byte{0, 0}, 1<<unix.RTN_LOCAL), 0, 0, 0, 0)

func spellMatch(name string, info nftables.Attrs) string {
	switch {
	case name == "comment" && strings.Contains(info.Text(), " "): // a single word would go unquoted
		return commentSpec(info.Text())
	case name == "addrtype" && bytes.Equal(info, toLocal):
		return "-m addrtype --dst-type LOCAL"
	}
	return ""
}
