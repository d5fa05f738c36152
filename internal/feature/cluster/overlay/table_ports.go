package overlay

import (
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// A container's connection to another node's mapped port is translated here, on the client's node. It
// then takes the same route as one straight to the container, and keeps its source address. So both
// nodes see who talks to whom.

// The maps of the translations. There is one of each for each family.
const (
	// mapPorts leads from a peer's address, a protocol and a port to a container and its port.
	mapPorts = "ports"
	// mapGateways leads from the address of a peer with release 1.1.0 to its gateway. Such a peer lists
	// no ports, and would take a masqueraded container for a machine outside.
	mapGateways = "gateways"
)

// destinationNAT comes after the host's own mapped ports, on either backend.
func (b *builder) destinationNAT() {
	rule := b.Translating("to_ports", nftables.ChainHookPrerouting, *nftables.ChainPriorityNATDest+1)
	// An address may have moved to this host since its former holder was last heard of.
	notLocal := nft.Route(expr.Fib{FlagDADDR: true, ResultADDRTYPE: true}).IsNot(nft.Native(unix.RTN_LOCAL)...)
	for _, s := range b.spans {
		addr := s.AddrType()
		b.Set(s.Set(mapPorts), addr, nftables.TypeInetProto, nftables.TypeInetService).Value = nft.Concat(addr, nftables.TypeInetService)
		b.Set(s.Set(mapGateways), addr).Value = addr

		name := s.Set("to_peer")
		rule(s.Packet(), s.Dst().Inside(s.whole), isNoGateway(s.Dst(), s.own), nft.Accept()) // A container has no mapped ports.
		rule(s.Packet(), s.Src().Inside(s.own), notLocal, nft.GoTo(name))

		toPeer := b.Chain(name)
		toPeer(s.Packet(), s.RedirectBy(s.Set(mapPorts), true, s.Dst(), nft.Protocol(), nft.DstPort()))
		toPeer(s.Packet(), s.RedirectBy(s.Set(mapGateways), false, s.Dst()))
	}
}

// isNoGateway matches an address that has another place in its subnet than the gateway has in own.
func isNoGateway(addr nft.Field, own netip.Prefix) nft.Exprs {
	hostBits := net.CIDRMask(own.Bits(), own.Addr().BitLen())
	place := model.GatewayOf(own).AsSlice()
	for i := range hostBits {
		hostBits[i] = ^hostBits[i]
		place[i] &= hostBits[i]
	}
	return addr.Masked(hostBits).IsNot(place...)
}

// appendPorts appends the translations of the ports that the peers have listed. They may be hundreds of
// thousands, so it makes room for them once.
func appendPorts(elements []nft.Element, m topology.Mesh, lists []topology.PeerContainers) []nft.Element {
	if len(lists) == 0 {
		return elements
	}
	shared := m.SharedAddrs()
	most := 0
	for _, list := range lists {
		if peer := m.AuthorOf(list); peer != nil {
			most += len(list.Ports) * len(m.PortAddrs(*peer, shared))
		}
	}
	elements = slices.Grow(elements, most)

	for _, list := range lists {
		isOwn := list.Network == m.Network && list.IsOf(m.Self)
		if isOwn {
			elements = append(elements, ownPortElements(m.Membership, list)...)
		}
		peer := m.AuthorOf(list)
		if peer == nil {
			continue
		}
		for _, addr := range m.PortAddrs(*peer, shared) {
			for _, port := range peer.PortsAt(list.Ports, addr) {
				elements = append(elements, portElement(port))
			}
		}
	}
	return elements
}

func portElement(port model.MappedPort) nft.Element {
	return nft.Element{
		Set:   nft.FamilyOf(port.At.Addr()).Set(mapPorts),
		Key:   nft.Key(port.At.Addr().AsSlice(), []byte{port.Protocol.Number()}, nft.Big16(port.At.Port())),
		Value: nft.Key(port.To.Addr().AsSlice(), nft.Big16(port.To.Port())),
	}
}

// gatewayElements sends containers to the gateway of each peer that has release 1.1.0.
func gatewayElements(m topology.Mesh) (elements []nft.Element) {
	for _, peer := range m.Peers {
		if !peer.IsRelease110() {
			continue
		}
		for _, subnet := range peer.Subnets {
			own := peer.Addr(model.FamilyOf(subnet.Addr())).Addr()
			if own.IsValid() {
				elements = append(elements, gatewayElement(own, model.GatewayOf(subnet)))
			}
		}
	}
	return elements
}

func gatewayElement(own, gateway netip.Addr) nft.Element {
	return nft.Element{Set: nft.FamilyOf(own).Set(mapGateways), Key: nft.Key(own.AsSlice()), Value: nft.Key(gateway.AsSlice())}
}
