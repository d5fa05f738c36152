package overlay

import (
	"fmt"
	"net/netip"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/linux/nft"
)

// The table marks the packets that the routing rules of detour_ports.go pick. So it can drop them while those
// rules are deleted or a VPN's have come before them, as the rules encrypt them while the table is flushed.

// chainToPeer marks a packet for a peer's own address if one of its ports calls for the tunnel.
const chainToPeer = "to_peer"

// blockSizes are those of the aligned blocks that a range of ports is cut into, since our sets hold only
// exact keys. Nomad's usual range makes 31 blocks.
var blockSizes = []int{4096, 256, 16, 1}

// setOfBlocks names the set that has a peer's address and the first port of each of its blocks of one size.
func setOfBlocks(f nft.Family, size int) string { return f.Set(fmt.Sprintf("mappable_%d", size)) }

func (b *builder) markByPort() {
	const chainByPort = "by_port"
	toPeer := b.Chain(chainToPeer)
	for _, port := range b.detour.outerPorts {
		toPeer(nft.Protocol().Is(unix.IPPROTO_UDP), nft.SrcPort().Is(nft.Big16(port)...), nft.Return())
	}
	for _, port := range []nft.Field{nft.SrcPort(), nft.DstPort()} {
		toPeer(nft.Protocol().Is(unix.IPPROTO_TCP), isIn(port, nomadPorts), nft.Return())
	}
	for _, protocol := range []byte{unix.IPPROTO_TCP, unix.IPPROTO_UDP, unix.IPPROTO_SCTP} {
		toPeer(nft.Protocol().Is(protocol), nft.GoTo(chainByPort))
	}

	byPort := b.Chain(chainByPort)
	for _, s := range b.spans {
		for _, size := range blockSizes {
			b.Set(setOfBlocks(s.Family, size), s.AddrType(), nftables.TypeInetService)
			block := nft.DstPort()
			if size > 1 {
				block = block.Masked(nft.Big16(^uint16(size - 1)))
			}
			byPort(s.Packet(), nft.In(setOfBlocks(s.Family, size), s.Dst(), block), b.setDetourMark(), nft.Return())
		}
	}
	// The answers to such a client will come through the tunnel.
	for _, ports := range b.Self.PortRanges {
		byPort(isIn(nft.SrcPort(), ports), nft.FromClient(), b.setDetourMark())
	}
}

func isIn(port nft.Field, ports topology.PortRange) nft.Exprs {
	return port.Between(nft.Big16(ports.First), nft.Big16(ports.Last))
}

// blockElements returns the elements for a peer's ranges at one of its addresses.
func blockElements(addr netip.Addr, ranges topology.PortRanges) (elements []nft.Element) {
	for _, ports := range ranges {
		for first := int(ports.First); first <= int(ports.Last); {
			size := largestBlock(first, int(ports.Last))
			key := nft.Key(addr.AsSlice(), nft.Big16(uint16(first)))
			elements = append(elements, nft.Element{Set: setOfBlocks(nft.FamilyOf(addr), size), Key: key})
			first += size
		}
	}
	return elements
}

// largestBlock returns the size of the largest block that begins at first, and does not go beyond last.
func largestBlock(first, last int) int {
	for _, size := range blockSizes {
		if first%size == 0 && first+size-1 <= last {
			return size
		}
	}
	return 1
}
