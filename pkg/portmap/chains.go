package portmap

import (
	"crypto/sha512"
	"encoding/hex"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// The chains of the nat table that all containers share.
const (
	DNATChain    = "CNI-HOSTPORT-DNAT"
	SetMarkChain = "CNI-HOSTPORT-SETMARK"
	MasqChain    = "CNI-HOSTPORT-MASQ"
)

// DefaultMarkBit is the packet mark bit that requests masquerading.
const DefaultMarkBit = 13

// Rule is one iptables rule.
type Rule struct {
	Chain string
	// Spec is what iptables-save prints after the chain's name.
	Spec string
	// First puts a new rule at the top of its chain instead of the end.
	First bool
}

// SharedRules returns the nat rules in and into the shared chains. They equal
// the stock plugin's, comments included, so that it finds them and adds none.
func SharedRules(markBit int) []Rule {
	mark := fmt.Sprintf("%#[1]x/%#[1]x", uint32(1)<<markBit)
	local := "-m addrtype --dst-type LOCAL -j " + DNATChain
	return []Rule{
		{Chain: SetMarkChain, Spec: `-m comment --comment "CNI portfwd masquerade mark" -j MARK --set-xmark ` + mark},
		{Chain: MasqChain, Spec: "-m mark --mark " + mark + " -j MASQUERADE"},
		{Chain: "POSTROUTING", Spec: `-m comment --comment "CNI portfwd requiring masquerade" -j ` + MasqChain, First: true},
		{Chain: "PREROUTING", Spec: local},
		{Chain: "OUTPUT", Spec: local},
	}
}

// SNAT says which clients of a mapped port appear with the host's address.
type SNAT string

// The modes, after the stock plugin's snat and masqAll keys.
const (
	SNATNone SNAT = "none"
	// SNATHairpin covers 127.0.0.1 and the container's own subnet.
	SNATHairpin SNAT = "hairpin"
	SNATAll     SNAT = "all"
)

// Owner is a container on a network. Both names must be valid under the CNI
// specification, which keeps quotes and spaces out of the rules.
type Owner struct {
	Network     string
	ContainerID string
}

// ChainName returns the name that stock plugins give to the owner's chain with
// this prefix: "DN-" for port mappings, "" for masquerading.
func (o Owner) ChainName(prefix string) string {
	sum := sha512.Sum512([]byte(o.Network + o.ContainerID))
	return ("CNI-" + prefix + hex.EncodeToString(sum[:]))[:28]
}

// Jumps returns the rules of DNATChain that lead to the owner's chain.
func (o Owner) Jumps(mappings []Mapping) []string {
	const multiportLimit, commentLimit = 15, 255
	comment := fmt.Sprintf(`dnat name: "%s" id: "%s"`, o.Network, o.ContainerID)
	comment = strconv.Quote(comment[:min(len(comment), commentLimit)])
	chain := o.ChainName("DN-")

	var jumps []string
	for _, protocol := range []Protocol{SCTP, TCP, UDP} {
		var ports []string
		for _, m := range mappings {
			if m.Protocol == protocol {
				ports = append(ports, strconv.Itoa(int(m.HostPort)))
			}
		}
		for group := range slices.Chunk(ports, multiportLimit) {
			jumps = append(jumps, fmt.Sprintf("-p %s -m comment --comment %s -m multiport --dports %s -j %s",
				protocol, comment, strings.Join(group, ","), chain))
		}
	}
	return jumps
}

// ChainRules returns the content of an owner's chain for one container
// address, given with the length of its subnet.
func ChainRules(mappings []Mapping, container netip.Prefix, snat SNAT) []string {
	var marked []string
	switch snat {
	case SNATAll:
		marked = []string{""}
	case SNATHairpin:
		marked = []string{"-s " + container.Masked().String() + " "}
		if container.Addr().Is4() {
			marked = append(marked, "-s 127.0.0.1/32 ")
		}
	case SNATNone:
	}

	var rules []string
	for _, m := range mappings {
		if !m.Serves(container.Addr()) {
			continue
		}
		match := fmt.Sprintf("-p %[1]s -m %[1]s --dport %[2]d", m.Protocol, m.HostPort)
		if m.Specific() {
			match = fmt.Sprintf("-d %s/%d %s", m.HostIP, m.HostIP.BitLen(), match)
		}
		for _, source := range marked {
			rules = append(rules, source+match+" -j "+SetMarkChain)
		}
		rules = append(rules, match+" -j DNAT --to-destination "+netip.AddrPortFrom(container.Addr(), m.ContainerPort).String())
	}
	return rules
}
