package tables

import (
	"slices"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// A container whose egress is limited may always ask the agent's resolver, which looks up only its listed
// names. Another program on the same port would look up any. So the rules go by the mark of the socket.

// resolverPorts returns a match for each port at which a query may arrive.
func resolverPorts() (matches []nft.Exprs) {
	for _, port := range spec.ResolverPorts() {
		matches = append(matches, slices.Concat(nft.Protocol().Is(byte(port.Protocol())), nft.DstPort().Is(nft.Big16(port.Number())...)))
	}
	return matches
}

// toResolver accepts a query that the resolver will get.
func (b *builder) toResolver(limited nft.AddRule, f nft.Family) {
	const name = "to_resolver"
	for _, addr := range b.realm.Resolvers {
		if nft.FamilyOf(addr) == f {
			limited(f.Packet(), f.Dst().Is(addr.AsSlice()...), nft.Jump(name))
		}
	}
	if !b.realm.UsesResolver() || b.HasChain(name) {
		return
	}
	rule := b.Chain(name)
	for _, port := range resolverPorts() {
		rule(port, nft.SocketMark().Is(nft.Native(model.ResolverMark)...), nft.Accept())
	}
}

// rejudgeDNS comes before the input chain accepts established connections. It has limitedChain judge every
// packet for another program on the resolver's ports. Otherwise a UDP flow that began with the resolver
// would go on with whoever gets its packets once the agent has stopped.
func (b *builder) rejudgeDNS(input nft.AddRule, limitedChain string) {
	if !b.realm.UsesResolver() {
		return
	}
	const name = "rejudge_dns"
	for _, port := range resolverPorts() {
		input(port, nft.Established(), nft.FromClient(), nft.Jump(name))
	}
	rule := b.Chain(name)
	foreign := nft.SocketMark().IsNot(nft.Native(model.ResolverMark)...)
	for _, f := range b.served() {
		limitedHere := slices.Concat(nft.In(f.Set(b.limited[spec.Egress].set), f.Src()), nft.In(f.Set(setContainers), f.Src()))
		rule(f.Packet(), limitedHere, foreign, nft.GoTo(f.Set(limitedChain)))
	}
}
