package overlay

import (
	"github.com/google/nftables"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// Behind NAT, the host does not have the address by which the cluster knows it, so its own rules for
// mapped ports miss that address. Under a policy, its containers' connections to it are translated
// here, since the router would send them back as the host's own.

// ownPortElements translates the ports in the node's own list.
func ownPortElements(m topology.Membership, list topology.PeerContainers) (elements []nft.Element) {
	if !m.Serves(model.FamilyOf(m.Self.Endpoint())) {
		return nil
	}
	for _, port := range model.MappedPorts(list.Ports).On(m.Self.Endpoint()) {
		elements = append(elements, portElement(port))
	}
	return elements
}

// ownPortsNAT has the replies to such a connection come back through the host, and not straight across
// the bridge. It comes after the rules that do the same for the host's other addresses.
func (b *builder) ownPortsNAT() {
	if !b.Self.Inside.IsValid() || !b.Self.Policy {
		return
	}
	rule := b.Translating("from_own_ports", nftables.ChainHookPostrouting, *nftables.ChainPriorityNATSource+1)
	for _, s := range b.spans {
		gateway := nft.Constant(s.AddrType(), model.GatewayOf(s.own).AsSlice())
		rule(s.Packet(), s.Src().Inside(s.own), s.Dst().Inside(s.own), nft.DestinationTranslated(), s.TranslateSource(gateway))
	}
}
