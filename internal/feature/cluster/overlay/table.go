package overlay

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/linux/nft"
)

// TablePrefix starts the name of every cluster network's table.
const TablePrefix = "nomad_cni_cluster_"

// tableName returns the name of a network's table, in the inet family.
func tableName(network string) string { return TablePrefix + topology.ShortName(network) }

// setPeers names the set of the other nodes' own addresses. There is one for each family.
const setPeers = "peers"

// Tables returns the table of each mesh. lists are those of the peers, and underPolicy names the
// networks that are under a policy on this node.
func Tables(meshes []topology.Mesh, lists []topology.PeerContainers, underPolicy []string) (tables []nft.Table) {
	detourOf := detours(meshes)
	for _, m := range meshes {
		membership := m.Membership
		membership.Awareness = topology.Awareness{} // No rule depends on it, so it may change on the fast path.
		table := nft.Table{TableID: nft.Inet(tableName(m.Network)), Design: design{membership, detourOf[m.Network]}}
		// A port is translated only at an address that means one node, so each has one owner.
		table.Bulk = []string{nft.IPv4.Set(mapPorts), nft.IPv6.Set(mapPorts)}
		table.Elements = slices.Concat(peerElements(m), listingElements(m))
		if slices.Contains(underPolicy, m.Network) {
			table.Elements = append(table.Elements, gatewayElements(m)...)
		}
		table.Elements = appendPorts(table.Elements, m, lists)
		tables = append(tables, table)
	}
	return tables
}

// peerElements returns the elements for the peers' own addresses.
func peerElements(m topology.Mesh) (elements []nft.Element) {
	if Encrypts(m.Tunnel) {
		return detourElements(m)
	}
	for _, addr := range m.PeerAddrs() {
		elements = append(elements, peerElement(addr))
	}
	return elements
}

func peerElement(addr netip.Addr) nft.Element {
	return nft.Element{Set: nft.FamilyOf(addr).Set(setPeers), Key: nft.Key(addr.AsSlice())}
}

// design is the nft.Design of one network's table.
type design struct {
	membership topology.Membership
	detour     detour
}

// Build implements nft.Design.
func (d design) Build() (nft.Layout, error) {
	b := &builder{Membership: d.membership, transport: TransportOf(d.membership.Tunnel), detour: d.detour}
	for i, r := range b.Ranges {
		b.spans = append(b.spans, span{Family: nft.FamilyOf(r.Subnet.Addr()), whole: r.Subnet, own: b.Self.Subnets[i]})
	}
	for _, f := range nft.Families() {
		b.Set(f.Set(setPeers), f.AddrType())
	}
	b.arrival()
	b.destinationNAT()
	b.noRelay()
	b.sourceNAT()
	b.ownPortsNAT()
	if Encrypts(b.Tunnel) {
		b.detourChains()
	}
	return b.Layout, nil
}
