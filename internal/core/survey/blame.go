package survey

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/host/trace"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// BlameForwarding names what drops forwarded traffic, and says how to let a subnet pass there.
// current means that the stop is in the rules that the iptables command sees.
func BlameForwarding(stop trace.Stop, subnet netip.Prefix, current bool) (culprit, fix string) {
	if stop.Ruleset == nil {
		culprit, fix = blameTable(stop.Drop, subnet)
	} else {
		culprit, fix = blameRuleset(stop.Ruleset, stop.Fate, subnet, current)
	}
	if isStrictForwardPorts(stop) {
		return strings.TrimSuffix(culprit, " (firewalld)") + " (firewalld's StrictForwardPorts)", strictForwardPortsFix()
	}
	return culprit, fix
}

// BlameRule names a drop that only its author can judge, and says how to remove it.
func BlameRule(stop trace.Stop) (culprit, fix string) {
	culprit, fix = BlameForwarding(stop, netip.Prefix{}, false)
	switch {
	case isStrictForwardPorts(stop):
		return culprit, fix
	case stop.Ruleset == nil:
		return culprit, fmt.Sprintf("if that is not meant, make an exception there; see `nft list chain %s %s`", stop.Drop.Table, stop.Drop.Chain)
	case stop.Fate.Spec == "":
		return culprit, "if that is not meant, accept them in that chain"
	}
	return culprit, "if that is not meant: " + IPTablesCommand(stop.Ruleset.Program, "-D", stop.Fate.Chain, stop.Fate.Spec)
}

// BlameUDPPort names what drops packets for one of the host's own ports, and says how to open it on a link.
func BlameUDPPort(stop trace.Stop, link string, port uint16) (culprit, fix string) {
	switch culprit, _ = BlameForwarding(stop, netip.Prefix{}, false); {
	case strings.HasSuffix(culprit, "(ufw)"):
		return culprit, fmt.Sprintf("ufw allow in on %s to any port %d proto udp", conflist.Quote(link), port)
	case strings.HasSuffix(culprit, "(firewalld)"):
		zone := fmt.Sprintf(`--zone="$(firewall-cmd --get-zone-of-interface=%s 2>/dev/null || firewall-cmd --get-default-zone)" --add-port=%d/udp`, conflist.Quote(link), port)
		return culprit, fmt.Sprintf("firewall-cmd %s && firewall-cmd --permanent %[1]s", zone)
	case stop.Ruleset == nil:
		return culprit, "nft " + conflist.Quote(fmt.Sprintf("insert rule %s %s iifname %q udp dport %d accept", stop.Drop.Table, stop.Drop.Base, link, port))
	}
	return culprit, IPTablesCommand(stop.Ruleset.Program, "-I", stop.Fate.Chain, fmt.Sprintf("-i %s -p udp --dport %d -j ACCEPT", link, port))
}

// blameRuleset names the program behind a drop, and its own way to make an exception,
// which survives its reloads.
func blameRuleset(r *trace.Ruleset, end trace.Fate, subnet netip.Prefix, current bool) (culprit, fix string) {
	owns := func(prefix string) bool {
		return strings.HasPrefix(end.Chain.Name, prefix) ||
			(end.Spec == "" && slices.ContainsFunc(r.Rules[end.Chain], func(r trace.Rule) bool { return strings.HasPrefix(r.Target, prefix) }))
	}
	culprit = fmt.Sprintf("a rule in %s chain %s", r.Program, end.Chain)
	if end.Spec == "" {
		culprit = fmt.Sprintf("the policy of %s chain %s", r.Program, end.Chain)
	}
	chain := end.Chain
	switch {
	case owns("ufw"):
		return culprit + " (ufw)", fmt.Sprintf("ufw route prepend allow from %s && ufw route prepend allow to %[1]s", subnet)
	case owns("DOCKER"):
		culprit += " (Docker)"
		if user := (iptables.Chain{Table: "filter", Name: "DOCKER-USER"}); r.Listing[user].Policy != "" {
			chain = user
		}
	case owns("FORWARD_ZONES"), owns("FWD"), end.Chain.Name == "FORWARD" && r.Listing[iptables.Chain{Table: "filter", Name: "FORWARD_ZONES"}].Policy != "":
		return culprit + " (firewalld)", FirewalldFix(subnet)
	case current && end.Spec != "" && strings.HasSuffix(end.Chain.Name, "-ADMIN"):
		return culprit, "if that is not meant: " + IPTablesCommand(r.Program, "-D", end.Chain, end.Spec)
	}
	return culprit, IPTablesCommand(r.Program, "-I", chain, fmt.Sprintf("-s %s -j ACCEPT", subnet)) + " && " +
		IPTablesCommand(r.Program, "-I", chain, fmt.Sprintf("-d %s -m conntrack --ctstate RELATED,ESTABLISHED,DNAT -j ACCEPT", subnet))
}

func blameTable(drop trace.Drop, subnet netip.Prefix) (culprit, fix string) {
	culprit = "a rule in"
	if drop.ByPolicy {
		culprit = "the policy of"
	}
	culprit += fmt.Sprintf(" chain %s of nftables table %s", drop.Chain, drop.Table)
	switch _, name, _ := strings.Cut(drop.Table, " "); {
	case name == "firewalld":
		return culprit + " (firewalld)", FirewalldFix(subnet)
	case strings.HasPrefix(name, "docker"):
		culprit += " (Docker)"
	}
	return culprit, "nft " + conflist.Quote(fmt.Sprintf(
		"insert rule %s %s %s saddr %s accept; insert rule %[1]s %[2]s %[3]s daddr %[4]s ct state established,related accept; "+
			"insert rule %[1]s %[2]s %[3]s daddr %[4]s ct status dnat accept", drop.Table, drop.Base, headerOf(subnet), subnet))
}

// headerOf returns nft's word for the header that holds a subnet's addresses.
func headerOf(subnet netip.Prefix) string {
	if subnet.Addr().Is6() {
		return "ip6"
	}
	return "ip"
}

// FirewalldFix returns the commands by which firewalld forwards a subnet's traffic.
func FirewalldFix(subnet netip.Prefix) string {
	return fmt.Sprintf("firewall-cmd --permanent --zone=trusted --add-source=%s && firewall-cmd --reload && %s", subnet, Command("repair"))
}

// IPTablesCommand returns the command that adds or deletes a rule.
func IPTablesCommand(program, verb string, chain iptables.Chain, spec string) string {
	words := []string{program}
	if chain.Table != "filter" {
		words = append(words, "-t", chain.Table)
	}
	for _, word := range slices.Concat([]string{verb, chain.Name}, iptables.Split(spec)) {
		words = append(words, conflist.Quote(word))
	}
	return strings.Join(words, " ")
}
