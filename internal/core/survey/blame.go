package survey

import (
	"fmt"
	"net/netip"
	"strings"

	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/host/trace"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad/conflist"
	"nomad-bridge-cni/pkg/portmap"
)

// BlameForwarding names what drops forwarded traffic, and says how to let a subnet pass there.
// current means that the stop is in the rules that the iptables command sees.
func BlameForwarding(stop trace.Stop, subnet netip.Prefix, current bool) (culprit, fix string) {
	culprit = culpritOf(stop)
	owner := ownerOf(stop)
	switch {
	case isStrictForwardPorts(stop):
		return culprit, strictForwardPortsFix()
	case owner == ownerUFW:
		return culprit, fmt.Sprintf("ufw route prepend allow from %s && ufw route prepend allow to %[1]s", subnet)
	case owner == ownerFirewalld:
		return culprit, FirewalldFix(subnet)
	case stop.Ruleset == nil:
		return culprit, forwardInTable(stop.Drop, subnet)
	}
	r, end := stop.Ruleset, stop.Fate
	// Whatever is in an admin chain, the operator has put there on purpose.
	byAdminRule := current && end.Spec != "" && strings.HasSuffix(end.Chain.Name, "-ADMIN")
	if byAdminRule && owner != ownerDocker {
		return culprit, deleteRule(stop)
	}
	chain := end.Chain
	// An exception in this chain survives Docker's restarts.
	dockerUser := iptables.Chain{Table: "filter", Name: "DOCKER-USER"}
	if owner == ownerDocker && r.Listing[dockerUser].Policy != "" {
		chain = dockerUser
	}
	outbound := fmt.Sprintf("-s %s -j ACCEPT", subnet)
	inbound := fmt.Sprintf("-d %s -m conntrack --ctstate RELATED,ESTABLISHED,DNAT -j ACCEPT", subnet)
	return culprit, IPTablesCommand(r.Program, "-I", chain, outbound) + " && " + IPTablesCommand(r.Program, "-I", chain, inbound)
}

// forwardInTable returns the command that lets a subnet's traffic pass an nftables table.
func forwardInTable(drop trace.Drop, subnet netip.Prefix) string {
	header := headerOf(subnet)
	return insertAccepts(drop,
		fmt.Sprintf("%s saddr %s", header, subnet),
		fmt.Sprintf("%s daddr %s ct state established,related", header, subnet),
		fmt.Sprintf("%s daddr %s ct status dnat", header, subnet))
}

// insertAccepts returns the command that accepts each match at the top of the chain that led to a drop.
func insertAccepts(drop trace.Drop, matches ...string) string {
	rules := make([]string, len(matches))
	for i, match := range matches {
		rules[i] = fmt.Sprintf("insert rule %s %s %s accept", drop.Table, drop.Base, match)
	}
	return "nft " + conflist.Quote(strings.Join(rules, "; "))
}

// BlameRule names a drop that only its author can judge, and says how to remove it.
func BlameRule(stop trace.Stop) (culprit, fix string) {
	culprit = culpritOf(stop)
	switch {
	case isStrictForwardPorts(stop):
		return culprit, strictForwardPortsFix()
	case stop.Ruleset == nil:
		return culprit, fmt.Sprintf("if that is not meant, make an exception there; "+
			"see `nft list chain %s %s`", stop.Drop.Table, stop.Drop.Chain)
	case stop.Fate.Spec == "":
		return culprit, "if that is not meant, accept them in that chain"
	}
	return culprit, deleteRule(stop)
}

func deleteRule(stop trace.Stop) string {
	return "if that is not meant: " + IPTablesCommand(stop.Ruleset.Program, "-D", stop.Fate.Chain, stop.Fate.Spec)
}

// BlameUDPPort names what drops packets for one of the host's own ports, and says how to open it on a link.
func BlameUDPPort(stop trace.Stop, link string, port uint16) (culprit, fix string) {
	culprit = culpritOf(stop)
	owner := ownerOf(stop)
	switch {
	case owner == ownerUFW:
		return culprit, fmt.Sprintf("ufw allow in on %s to any port %d proto udp", conflist.Quote(link), port)
	case owner == ownerFirewalld:
		zone := fmt.Sprintf("firewall-cmd --get-zone-of-interface=%s 2>/dev/null || firewall-cmd --get-default-zone", conflist.Quote(link))
		args := fmt.Sprintf(`--zone="$(%s)" --add-port=%d/udp`, zone, port)
		return culprit, fmt.Sprintf("firewall-cmd %s && firewall-cmd --permanent %[1]s", args)
	case stop.Ruleset == nil:
		return culprit, insertAccepts(stop.Drop, fmt.Sprintf("iifname %q udp dport %d", link, port))
	}
	accept := fmt.Sprintf("-i %s -p udp --dport %d -j ACCEPT", link, port)
	return culprit, IPTablesCommand(stop.Ruleset.Program, "-I", stop.Fate.Chain, accept)
}

// BlameGatewayPort names what drops containers' packets for a port of their gateway, and says how to let them pass.
func BlameGatewayPort(stop trace.Stop, g model.Gateway, protocol portmap.Protocol, port uint16) (culprit, fix string) {
	culprit = culpritOf(stop)
	owner := ownerOf(stop)
	switch {
	case owner == ownerUFW:
		return culprit, fmt.Sprintf("ufw prepend allow from %s to %s port %d proto %s", g.Subnet, g.Addr, port, protocol)
	case owner == ownerFirewalld:
		zone := fmt.Sprintf("firewall-cmd --get-zone-of-source=%s 2>/dev/null || ", g.Subnet)
		if g.Link != "" {
			zone += fmt.Sprintf("firewall-cmd --get-zone-of-interface=%s 2>/dev/null || ", conflist.Quote(g.Link))
		}
		rule := fmt.Sprintf("rule family=ipv%d source address=%s destination address=%s port port=%d protocol=%s accept",
			model.FamilyOf(g.Addr), g.Subnet, g.Addr, port, protocol)
		args := fmt.Sprintf(`--zone="$(%sfirewall-cmd --get-default-zone)" --add-rich-rule=%s`, zone, conflist.Quote(rule))
		return culprit, fmt.Sprintf("firewall-cmd %s && firewall-cmd --permanent %[1]s", args)
	case stop.Ruleset == nil:
		match := fmt.Sprintf("%s saddr %s %[1]s daddr %[3]s %s dport %d", headerOf(g.Subnet), g.Subnet, g.Addr, protocol, port)
		return culprit, insertAccepts(stop.Drop, match)
	}
	accept := fmt.Sprintf("-s %s -d %s -p %s --dport %d -j ACCEPT", g.Subnet, g.Addr, protocol, port)
	return culprit, IPTablesCommand(stop.Ruleset.Program, "-I", stop.Fate.Chain, accept)
}

// headerOf returns nft's word for the header that holds a subnet's addresses.
func headerOf(subnet netip.Prefix) string {
	if subnet.Addr().Is6() {
		return "ip6"
	}
	return "ip"
}
