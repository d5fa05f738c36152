package survey

import (
	"fmt"
	"net/netip"

	"nomad-bridge-cni/internal/host/trace"
)

// BlameHostRequests names what drops the host's own packets after a mapped port has sent them
// on to a subnet, and says how to let those pass.
func BlameHostRequests(stop trace.Stop, subnet netip.Prefix) (culprit, fix string) {
	return blameWithException(stop,
		fmt.Sprintf("-d %s -m addrtype --src-type LOCAL -m conntrack --ctstate DNAT", subnet),
		fmt.Sprintf("%s daddr %s fib saddr type local ct status dnat", headerOf(subnet), subnet))
}

// BlameHostReplies is HostRequests for the replies to those packets.
func BlameHostReplies(stop trace.Stop, subnet netip.Prefix) (culprit, fix string) {
	return blameWithException(stop,
		fmt.Sprintf("-s %s -m conntrack --ctstate DNAT --ctdir REPLY", subnet),
		fmt.Sprintf("%s saddr %s ct status dnat ct direction reply", headerOf(subnet), subnet))
}

// blameWithException returns the command that makes an exception to a stop. It takes the exception's
// match as iptables spells it, and as nft does.
func blameWithException(stop trace.Stop, iptablesMatch, nftMatch string) (culprit, fix string) {
	culprit, fix = BlameRule(stop)
	switch {
	case isStrictForwardPorts(stop):
		return culprit, fix
	case stop.Ruleset == nil:
		return culprit, insertAccepts(stop.Drop, nftMatch)
	}
	return culprit, IPTablesCommand(stop.Ruleset.Program, "-I", stop.Fate.Chain, iptablesMatch+" -j ACCEPT")
}
