package overlay

import (
	"net/netip"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// At its mapped ports, a node under a policy takes a peer's high source ports for those of a masqueraded
// container, and refuses them. So the host must keep out of those ports, whether or not it is under a
// policy itself. Its sockets do by default, but the operator may have widened ip_local_port_range.

// setListing names the set of the addresses of the peers that list their workloads because
// some node has a policy. There is one for each family.
const setListing = "listing_peers"

// lowerHostPorts moves the host's connections to those peers into the range that Linux has by default.
func (b *builder) lowerHostPorts(postrouting nft.AddRule, s span) {
	b.Set(s.Set(setListing), s.AddrType())
	toListingPeer := nft.In(s.Set(setListing), s.Dst())
	fromHighPort := nft.SrcPort().Between(nft.Big16(model.FirstContainerPort), nft.Big16(65535))
	fromHost := nft.Route(expr.Fib{FlagSADDR: true, ResultADDRTYPE: true}).Is(nft.Native(unix.RTN_LOCAL)...)
	toDefaultRange := s.TranslateSourcePort(nft.PortRange{First: 32768, Last: model.FirstContainerPort - 1})
	for _, protocol := range []byte{unix.IPPROTO_TCP, unix.IPPROTO_UDP, unix.IPPROTO_SCTP} {
		postrouting(s.Packet(), toListingPeer, nft.Protocol().Is(protocol), fromHighPort, fromHost, toDefaultRange)
	}
}

func listingElements(m topology.Mesh) (elements []nft.Element) {
	var addrs []netip.Addr
	for _, peer := range m.Peers {
		if peer.Lists && !peer.ListsWithoutPolicy {
			addrs = append(addrs, peer.AllAddrs()...)
		}
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	for _, addr := range slices.Compact(addrs) {
		if m.Serves(model.FamilyOf(addr)) {
			elements = append(elements, nft.Element{Set: nft.FamilyOf(addr).Set(setListing), Key: nft.Key(addr.AsSlice())})
		}
	}
	return elements
}
