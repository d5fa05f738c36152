package tables

import (
	"net"
	"slices"
	"strconv"

	"github.com/google/nftables"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// The sets that the inet table has if the domain has a cluster network.
const (
	// remote begins the name of each set and chain that is about other nodes.
	remote = "remote_"
	// setOutsiders holds the remote containers that are known to have no identity.
	setOutsiders = remote + "outsiders"
	// setNodes holds the peers' own addresses, to which a container's packets keep their source.
	setNodes = remote + "nodes"
	// setDisputed holds this node's containers that other nodes may take for another job.
	setDisputed = "withheld"
)

func (b *builder) remoteSets(f nft.Family) {
	if len(b.domain.Remote) == 0 {
		return
	}
	b.Set(f.Set(setNodes), f.AddrType())
	b.Set(f.Set(setDisputed), f.AddrType())
	for _, g := range b.peers {
		b.Set(f.Set(remote+g.set), f.AddrType())
	}
	if b.IsolateNamespaces {
		b.Set(f.Set(setOutsiders), f.AddrType())
		for i := range namespaceHalves {
			b.Set(f.Set(remote+setInNamespace+strconv.Itoa(i)), f.AddrType(), nftables.TypeClassID)
		}
	}
}

// clusterRanges returns the ranges of the domain's cluster networks in one family.
func (b *builder) clusterRanges(f nft.Family) (ranges []model.Span) {
	for _, c := range b.domain.Remote {
		ranges = append(ranges, c.Ranges...)
	}
	return slices.DeleteFunc(ranges, func(r model.Span) bool { return nft.FamilyOf(r.Own.Addr()) != f })
}

// elsewhere matches an address of the range that is for another node. Containers may still
// run on a subnet of the range that this node has had before.
func (b *builder) elsewhere(r model.Span, addr nft.Field) nft.Exprs {
	match := slices.Concat(addr.Inside(r.Whole), addr.Outside(r.Own))
	for _, subnet := range b.domain.Subnets {
		if subnet != r.Own && subnet.Overlaps(r.Whole) {
			match = append(match, addr.Outside(subnet)...)
		}
	}
	return match
}

// gateway matches the first address of any node's subnet of the range, which is the node's own.
func gateway(r model.Span, addr nft.Field) nft.Exprs {
	size := r.Whole.Addr().BitLen()
	mask := net.CIDRMask(r.Whole.Bits(), size)
	subnetBits := net.CIDRMask(r.Own.Bits(), size)
	for i := range mask {
		mask[i] |= ^subnetBits[i]
	}
	return addr.Masked(mask).Is(model.GatewayOf(r.Whole).AsSlice()...)
}

// toRemote judges the egress of a screened packet, if it is for another node.
func (b *builder) toRemote(rule nft.AddRule, f nft.Family) {
	ranges := b.clusterRanges(f)
	deny := denied(spec.Egress)
	if len(ranges) == 0 {
		return
	}
	name := f.Set(remote + "to")
	rule(f.Packet(), nft.In(f.Set(setDisputed), f.Src()), nft.In(f.Set(setNodes), f.Dst()), deny)
	for _, r := range ranges {
		// A container of another network would arrive masqueraded, and be taken for this host.
		rule(f.Packet(), b.elsewhere(r, f.Dst()), f.Src().Outside(r.Own), nft.In(f.Set(setContainers), f.Src()), deny)
		rule(f.Packet(), b.elsewhere(r, f.Dst()), nft.GoTo(name))
	}
	to := b.Chain(name)
	to(f.Packet(), nft.In(f.Set(setDisputed), f.Src()), deny)
	to(f.Packet(), nft.NotIn(f.Set(b.limited[spec.Egress].set), f.Src()), nft.Accept())
	b.grants(to, f, toOtherNode)
	to(deny)
}

// fromRemote judges the ingress of a screened packet, if it is from another node.
func (b *builder) fromRemote(rule nft.AddRule, f nft.Family) {
	ranges := b.clusterRanges(f)
	deny := denied(spec.Ingress)
	if len(ranges) == 0 {
		return
	}
	fromJob := f.Set(remote + "from_job")
	fromHost := f.Set(remote + "from_host")
	isolate := f.Set(remote + chainIsolate)
	for _, r := range ranges {
		rule(f.Packet(), b.elsewhere(r, f.Src()), nft.In(f.Set(setDisputed), f.Dst()), deny)
		rule(f.Packet(), b.elsewhere(r, f.Src()), gateway(r, f.Src()), nft.In(f.Set(setIdentified), f.Dst()), nft.GoTo(fromHost))
		rule(f.Packet(), b.elsewhere(r, f.Src()), nft.In(f.Set(setIdentified), f.Dst()), nft.GoTo(fromJob))
	}
	b.admitRemote(b.Chain(fromHost), f, fromOtherHost)

	job := b.Chain(fromJob)
	b.grants(job, f, fromRemoteBeforeIsolation)
	if b.IsolateNamespaces {
		// An address that is not known is in no namespace, and so is refused.
		job(f.Packet(), nft.NotIn(f.Set(setOutsiders), f.Src()), nft.Jump(isolate))
		b.sameNamespace(b.Chain(isolate), f, f.Dst(), remote+setInNamespace, f.Src())
	}
	b.admitRemote(job, f, fromRemoteAfterIsolation)
}

// admitRemote ends a chain. It accepts a packet if nothing limits its target, or if the policy
// lists its sender as a kind of peer that is tried at the checkpoint.
func (b *builder) admitRemote(rule nft.AddRule, f nft.Family, at checkpoint) {
	rule(f.Packet(), nft.NotIn(f.Set(b.limited[spec.Ingress].set), f.Dst()), nft.Accept())
	b.grants(rule, f, at)
	rule(denied(spec.Ingress))
}
