package tables

import (
	"slices"
	"strconv"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
)

// beforeFilters is the priority of the chains that judge.
const beforeFilters = -140

// The chains of the inet table that others refer to.
const (
	chainScreen    = "screen"
	chainClosed    = "closed"
	chainDiscovery = "discovery"
	chainFromVeth  = "from_veth"
	chainIsolate   = "isolate"
	chainDeny      = "deny_"
)

// inetTable adds the rules that judge connections. They come after any DNAT, and
// before the chains in which a host's firewall accepts.
func (b *builder) inetTable() {
	b.inetSets()
	b.discovery()
	b.closed()
	b.screen()
	b.ended()
	b.isolate()
	for _, d := range spec.Directions() {
		b.deny(d, b.Mode())
	}
	input := b.Hooked("input", nftables.ChainHookInput, beforeFilters)
	fromVeth := slices.Concat(isOurVeth(nft.InLink()), nft.GoTo(chainFromVeth))
	if len(b.realm.PTP) > 0 {
		// This comes before connection tracking, which a forged packet could mislead.
		prerouting := b.Hooked("prerouting", nftables.ChainHookPrerouting, *nftables.ChainPriorityRaw)
		b.acceptGenuine(prerouting)
		prerouting(fromVeth)
	} else {
		input(packetType().Is(unix.PACKET_MULTICAST), fromVeth)
	}
	b.fromVeth()
	b.egress(input, "to_host", toOwnHost, b.toThisHost)
	b.egress(b.Hooked("forward_out", nftables.ChainHookForward, beforeFilters), "from_job", toForwarded, b.betweenNodes)
	b.ingress(b.Hooked("forward_in", nftables.ChainHookForward, beforeFilters+1))
	b.auditedRules()
	b.countSeen()
	b.sourcePorts()
}

// served returns the families in which containers have addresses.
func (b *builder) served() (served []nft.Family) {
	for _, f := range b.realm.Families {
		served = append(served, nft.Family(f))
	}
	return served
}

func (b *builder) inetSets() {
	b.Set(setVeths, nftables.TypeIFName)
	b.Set(setForged, nftables.TypeIFName).Counter = true
	b.domainSets()
	for _, f := range nft.Families() {
		b.Set(f.Set(setContainers), f.AddrType())
		b.Set(f.Set(setOrigins), nftables.TypeIFName, f.AddrType())
	}
	for _, f := range b.served() {
		b.Set(f.Set(setIdentified), f.AddrType())
		b.Set(f.Set(setSelf), f.AddrType(), f.AddrType())
		b.denialSets(f)
		b.namespaceSets(f)
		b.remoteSets(f)
		b.groupSets(f)
	}
}

func (b *builder) denialSets(f nft.Family) {
	addr := f.AddrType()
	for _, d := range spec.Directions() {
		b.Set(f.Set(setDenied+d.String()), addr).Counter = true
	}
	for _, set := range deniedSets() {
		b.addCounting(f, set)
	}
}

func (b *builder) namespaceSets(f nft.Family) {
	if !b.IsolateNamespaces {
		return
	}
	for i := range namespaceHalves {
		b.Set(f.Set(setInNamespace+strconv.Itoa(i)), f.AddrType(), nftables.TypeClassID)
		b.Set(f.Set(setNamespaceOf+strconv.Itoa(i)), f.AddrType()).Value = nftables.TypeClassID
	}
}

// groupSets adds one set for all the groups that have the same selectors.
func (b *builder) groupSets(f nft.Family) {
	added := map[string]bool{}
	for _, g := range b.groups {
		if !added[g.set] {
			added[g.set] = true
			b.Set(f.Set(g.set), f.AddrType())
		}
	}
}
