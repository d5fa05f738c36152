package tables

import (
	"slices"
	"strconv"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
)

// egress fills a base chain with the rules that judge a packet by its source. A source that the
// policy limits goes on to limitedChain. Before that, acrossNodes adds its rules for other nodes.
func (b *builder) egress(rule nft.AddRule, limitedChain string, at checkpoint, acrossNodes func(nft.AddRule, nft.Family)) {
	b.stopEnded(rule)
	if at.ownHost {
		b.rejudgeDNS(rule, limitedChain)
	}
	rule(nft.Established(), nft.Accept())
	rule(nft.Jump(chainScreen))

	for _, f := range b.served() {
		acrossNodes(rule, f)
		name := f.Set(limitedChain)
		rule(f.Packet(), nft.In(f.Set(b.limited[spec.Egress].set), f.Src()), nft.GoTo(name))

		limited := b.Chain(name)
		b.grants(limited, f, at)
		limited(denied(spec.Egress))
	}
}

// ingress fills a base chain with the rules that judge a packet by its target.
func (b *builder) ingress(rule nft.AddRule) {
	rule(nft.Established(), nft.Accept())
	for _, f := range b.served() {
		name := f.Set("to_job")
		rule(f.Packet(), nft.In(f.Set(setIdentified), f.Dst()), nft.GoTo(name))
		job := b.Chain(name)
		b.grants(job, f, fromBeforeIsolation)
		if b.IsolateNamespaces {
			job(f.Packet(), nft.In(f.Set(setIdentified), f.Src()), nft.Jump(f.Set(chainIsolate)))
		}
		job(f.Packet(), nft.NotIn(f.Set(b.limited[spec.Ingress].set), f.Dst()), nft.Accept())
		b.grants(job, f, fromAfterIsolation)
		job(denied(spec.Ingress))
		rule(f.Packet(), nft.In(f.Set(setContainers), f.Dst()), nft.Accept())
	}
	// Any packet that gets here is for no known container. A broadcast or multicast is left to the
	// bridge table, which sees each receiver.
	unicast := slices.Concat(packetType().IsNot(unix.PACKET_BROADCAST), packetType().IsNot(unix.PACKET_MULTICAST))
	for _, bridge := range b.realm.Bridges {
		rule(nft.OutLink().Is(nft.LinkName(bridge)...), unicast, nft.GoTo(chainClosed))
	}
	for _, subnet := range b.realm.PTP {
		f := nft.FamilyOf(subnet.Addr())
		rule(isVeth(nft.OutLink()), f.Packet(), f.Dst().Inside(subnet), nft.GoTo(chainClosed))
	}
}

// isolate denies a packet between two namespaces.
func (b *builder) isolate() {
	if !b.IsolateNamespaces {
		return
	}
	for _, f := range b.served() {
		rule := b.Chain(f.Set(chainIsolate))
		sameNamespace(rule, f, f.Src(), f.Dst())
		if b.spansNodes() {
			sameNamespace(rule, f, f.Dst(), f.Src())
		}
		rule(clearPriority())
	}
}

// sameNamespace denies a packet unless both of its ends are in one namespace. Its rules apply only
// if local is the address of a container of this node, since only those are in the maps.
//
// nftables cannot compare the results of two lookups. So the first result is carried to the second
// lookup in the packet's priority, which the veth that it is about to cross would clear anyway.
func sameNamespace(rule nft.AddRule, f nft.Family, local, other nft.Field) {
	for i := range namespaceHalves {
		half := strconv.Itoa(i)
		namespace := local.Through(f.Set(setNamespaceOf+half), nftables.TypeClassID)
		differs := nft.NotIn(f.Set(setInNamespace+half), other, priority())
		rule(f.Packet(), setPriority(namespace), differs, clearPriority(), denied(spec.Ingress))
	}
}
