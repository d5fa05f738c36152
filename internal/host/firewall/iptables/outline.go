package iptables

import (
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// outline is as much of another program's rule as decides where our accepts go.
type outline struct {
	reach  reach
	target string
	// goTo means that packets do not come back from the target to the next rule.
	goTo bool
}

// reach says which packets a rule is for.
type reach int

const (
	everyPacket reach = iota
	oneProtocol
	somePackets
)

// outlineOf reads a rule as iptables-save prints it, or its sketch.
func outlineOf(spec string) (o outline) {
	args := Split(spec)
	for i := 0; i+1 < len(args); i += 2 {
		switch option, value := args[i], args[i+1]; {
		case option == "-j" || option == "-g":
			o.target = value
			o.goTo = option == "-g"
			return o
		case option == "--comment" || (option == "-m" && value == "comment"):
		case option == "-p":
			o.reach = max(o.reach, oneProtocol)
		default:
			o.reach = somePackets
			i-- // the option may have no value
		}
	}
	return o
}

// isCatchAll reports whether the rule is where a firewall's default begins. RETURN, in a
// built-in chain, leads to its policy.
func (o outline) isCatchAll() bool {
	// On its iptables backend, firewalld rejects in every zone what the zone does not allow.
	purpose, prefixed := strings.CutPrefix(o.target, "FORWARD_")
	firewalldZones := prefixed && (strings.Contains(purpose, "ZONES") || strings.HasPrefix(purpose, "POLICIES"))
	final := slices.Contains([]string{"DROP", "REJECT", "RETURN"}, o.target)
	return o.reach == everyPacket && (final || firewalldZones)
}

// mayDrop reports whether our accepts must follow the rule. Any chain may get a drop at
// any time. The exceptions are those in which ufw logs and carries out its default, and
// CNI-FORWARD, which the packet has been through already.
func (o outline) mayDrop() bool {
	program, purpose, _ := strings.Cut(o.target, "-")
	if program == "ufw" || program == "ufw6" {
		return !slices.Contains([]string{"after-logging-forward", "reject-forward", "track-forward"}, purpose)
	}
	return !slices.Contains([]string{"", "ACCEPT", "LOG", "NFLOG", forwardChain.Name}, o.target)
}

// leadsEveryPacketTo returns the chain, if the target is one, that may hold the catch-all.
// Docker's hold none: even a bare drop in DOCKER-USER is meant for containers.
func (o outline) leadsEveryPacketTo() (Chain, bool) {
	ours := o.target == forwardChain.Name || o.target == admitChain.Name
	mayHoldIt := o.target != "" && !ours && !strings.HasPrefix(o.target, dockerPrefix)
	return Chain{"filter", o.target}, o.reach == everyPacket && mayHoldIt
}

// sketch returns a text with the same outline as a rule of the nft variant. That spares
// iptables the reading of a long chain, which on a busy host might never end.
func sketch(rule nft.KernelRule, family model.Family) string {
	var o outline
	for _, expr := range rule.Exprs.All() {
		o.take(expr.Get(unix.NFTA_EXPR_NAME).Text(), expr.Get(unix.NFTA_EXPR_DATA), family)
	}
	conditions := map[reach]string{oneProtocol: "-p some ", somePackets: "-m some "}[o.reach]
	switch {
	case o.target == "":
		return ""
	case o.target == admitChain.Name && o.reach != everyPacket:
		return nestedAdmitJump(family) // It may have to be deleted, which takes its whole text.
	case o.goTo:
		return conditions + "-g " + o.target
	}
	return conditions + "-j " + o.target
}

// take adds one expression of a rule to the outline.
func (o *outline) take(name string, data nft.Attrs, family model.Family) {
	const ipv4Protocol = 9 // its offset in the header
	condition := somePackets
	switch name {
	case "counter", "cmp", "log":
		condition = everyPacket
	case "match":
		if data.Get(unix.NFTA_MATCH_NAME).Text() == "comment" {
			condition = everyPacket
		}
	case "meta":
		if data.Get(unix.NFTA_META_KEY).Number() == unix.NFT_META_L4PROTO {
			condition = oneProtocol
		}
	case "payload":
		inHeader := data.Get(unix.NFTA_PAYLOAD_BASE).Number() == unix.NFT_PAYLOAD_NETWORK_HEADER
		if family == model.IPv4 && inHeader && data.Get(unix.NFTA_PAYLOAD_OFFSET).Number() == ipv4Protocol {
			condition = oneProtocol
		}
	case "target":
		o.target = data.Get(unix.NFTA_TARGET_NAME).Text()
		condition = everyPacket
	case "reject":
		o.target = "REJECT"
		condition = everyPacket
	case "immediate":
		o.target, o.goTo = verdictOf(data)
		condition = everyPacket
	}
	o.reach = max(o.reach, condition)
}

// verdictOf returns the target that an immediate expression stands for, or "" if it only
// loads a value.
func verdictOf(data nft.Attrs) (target string, goTo bool) {
	const drop, accept = 0, 1 // NF_DROP, NF_ACCEPT
	verdict := data.Get(unix.NFTA_IMMEDIATE_DATA).Get(unix.NFTA_DATA_VERDICT)
	if verdict == nil {
		return "", false
	}
	code := int32(verdict.Get(unix.NFTA_VERDICT_CODE).Number())
	if code == unix.NFT_JUMP || code == unix.NFT_GOTO {
		return verdict.Get(unix.NFTA_VERDICT_CHAIN).Text(), code == unix.NFT_GOTO
	}
	return map[int32]string{drop: "DROP", accept: "ACCEPT", unix.NFT_RETURN: "RETURN"}[code], false
}
