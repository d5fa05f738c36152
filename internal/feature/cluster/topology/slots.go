package topology

import (
	"encoding/binary"
	"math/big"
	"net"
	"net/netip"
	"slices"
)

// Slots returns how many nodes the ranges have room for, or a million if that is fewer.
func (c Cluster) Slots() int {
	const mostBits = 20
	bits := mostBits
	for _, r := range c.Ranges {
		bits = min(bits, r.NodePrefix-r.Subnet.Bits())
	}
	return 1 << bits
}

// SubnetsAt returns the subnets of a slot, one of each range.
func (c Cluster) SubnetsAt(slot int) (subnets []netip.Prefix) {
	for _, r := range c.Ranges {
		size := r.Subnet.Addr().BitLen()
		n := numberOf(r.firstSubnet())
		n.Add(n, big.NewInt(int64(slot)))
		n.Lsh(n, uint(size-r.NodePrefix))
		addr, _ := netip.AddrFromSlice(n.FillBytes(make([]byte, size/8)))
		subnets = append(subnets, netip.PrefixFrom(addr, r.NodePrefix))
	}
	return subnets
}

// SlotOf returns the slot of a subnet of the first range, if it has one.
func (c Cluster) SlotOf(subnet netip.Prefix) (slot int, ok bool) {
	r := c.Ranges[0]
	if !r.Holds(subnet) {
		return 0, false
	}
	n := numberOf(subnet)
	n.Sub(n, numberOf(r.firstSubnet()))
	return int(n.Int64()), n.IsInt64() && n.Int64() < int64(c.Slots())
}

// Fits reports whether subnets are all the subnets of one slot.
func (c Cluster) Fits(subnets []netip.Prefix) bool {
	if len(subnets) == 0 || len(subnets) != len(c.Ranges) {
		return false
	}
	slot, ok := c.SlotOf(subnets[0])
	return ok && slices.Equal(c.SubnetsAt(slot), subnets)
}

func (r Range) firstSubnet() netip.Prefix { return netip.PrefixFrom(r.Subnet.Addr(), r.NodePrefix) }

// numberOf returns a subnet's address without its host bits.
func numberOf(subnet netip.Prefix) *big.Int {
	n := new(big.Int).SetBytes(subnet.Addr().AsSlice())
	return n.Rsh(n, uint(subnet.Addr().BitLen()-subnet.Bits()))
}

// SubnetNumber tells a subnet from all others of its range. Unlike its slot, it stays the same
// if the range is widened.
func SubnetNumber(subnet netip.Prefix) uint32 {
	number := numberOf(subnet).FillBytes(make([]byte, net.IPv6len))
	return binary.BigEndian.Uint32(number[net.IPv6len-4:])
}
