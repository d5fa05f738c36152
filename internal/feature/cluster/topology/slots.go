package topology

import (
	"encoding/binary"
	"math/big"
	"net"
	"net/netip"
)

// A node's subnets have the same place in each range, which is its slot. So one
// check-and-set claims them all.

// Slots returns how many nodes the ranges have room for, or a million if that is fewer.
func (c Cluster) Slots() int {
	bits := 20
	for _, r := range c.Ranges {
		bits = min(bits, r.NodePrefix-r.Subnet.Bits())
	}
	return 1 << bits
}

// SubnetsAt returns those of a slot.
func (c Cluster) SubnetsAt(slot int) (subnets []netip.Prefix) {
	for _, r := range c.Ranges {
		size := r.Subnet.Addr().BitLen()
		n := numberOf(netip.PrefixFrom(r.Subnet.Addr(), r.NodePrefix))
		n.Add(n, big.NewInt(int64(slot))).Lsh(n, uint(size-r.NodePrefix))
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
	n.Sub(n, numberOf(netip.PrefixFrom(r.Subnet.Addr(), r.NodePrefix)))
	return int(n.Int64()), n.IsInt64() && n.Int64() < int64(c.Slots())
}

// numberOf returns a subnet's address without its host bits.
func numberOf(subnet netip.Prefix) *big.Int {
	n := new(big.Int).SetBytes(subnet.Addr().AsSlice())
	return n.Rsh(n, uint(subnet.Addr().BitLen()-subnet.Bits()))
}

// SubnetNumber tells a subnet from all others of its range. Unlike its slot, it stays the same
// if the range is widened.
func SubnetNumber(subnet netip.Prefix) uint32 {
	return binary.BigEndian.Uint32(numberOf(subnet).FillBytes(make([]byte, net.IPv6len))[net.IPv6len-4:])
}

// TunnelMAC returns that of the node's VXLAN link, which every peer can work out.
func (n Node) TunnelMAC() net.HardwareAddr {
	return binary.BigEndian.AppendUint32([]byte{0x02, 0x6e}, SubnetNumber(n.Subnets[0]))
}
