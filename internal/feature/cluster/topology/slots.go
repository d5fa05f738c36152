package topology

import "net/netip"

// Slots returns how many nodes the ranges have room for, or a million if that is fewer.
func (c Cluster) Slots() int {
	const mostBits = 20
	bits := mostBits
	for _, r := range c.Ranges {
		bits = min(bits, r.NodePrefix-r.Subnet.Bits())
	}
	return 1 << max(0, bits)
}

// SubnetsAt returns the subnets of a slot, one of each range.
func (c Cluster) SubnetsAt(slot int) (subnets []netip.Prefix) {
	for _, r := range c.Ranges {
		subnets = append(subnets, r.subnetAt(slot))
	}
	return subnets
}

// subnetAt writes a slot's number into the last bits of a subnet's prefix.
func (r Range) subnetAt(slot int) netip.Prefix {
	bytes := r.Subnet.Addr().AsSlice()
	for bit := r.NodePrefix - 1; slot > 0 && bit >= 0; bit-- {
		bytes[bit/8] |= byte(slot&1) << (7 - bit%8)
		slot >>= 1
	}
	addr, _ := netip.AddrFromSlice(bytes)
	return netip.PrefixFrom(addr, r.NodePrefix)
}

func (r Range) hasAt(slot int, subnet netip.Prefix) bool {
	return r.Holds(subnet) && r.subnetAt(slot) == subnet
}

// SlotOf returns the slot of a subnet of the first range, if it has one.
func (c Cluster) SlotOf(subnet netip.Prefix) (slot int, ok bool) {
	slot = int(SubnetNumber(subnet) % uint32(c.Slots()))
	return slot, c.Ranges[0].hasAt(slot, subnet)
}

// Fits reports whether subnets are all the subnets of one slot.
func (c Cluster) Fits(subnets []netip.Prefix) bool {
	if len(subnets) == 0 || len(subnets) != len(c.Ranges) {
		return false
	}
	slot, ok := c.SlotOf(subnets[0])
	for i, r := range c.Ranges {
		ok = ok && r.hasAt(slot, subnets[i])
	}
	return ok
}

// SubnetNumber returns the last 32 bits of a subnet's prefix, which tell it from all others of its range.
// Unlike its slot, that stays the same if the range is widened.
func SubnetNumber(subnet netip.Prefix) (number uint32) {
	bytes := subnet.Addr().AsSlice()
	for bit := max(0, subnet.Bits()-32); bit < subnet.Bits(); bit++ {
		number = number<<1 | uint32(bytes[bit/8]>>(7-bit%8)&1)
	}
	return number
}
