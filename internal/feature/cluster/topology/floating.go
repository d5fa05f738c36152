package topology

import (
	"cmp"
	"net/netip"
	"slices"
)

// A floating address moves when its holder fails, and then stays in that node's record too. The node that
// has gained it later is the one that has it.

// GainedOf returns the Gained that this node is to publish, when it is about to be self.
func (m Mesh) GainedOf(self Node) uint64 {
	gained := m.Self.Gained
	if slices.Equal(self.OtherAddrs, m.Self.OtherAddrs) {
		return gained
	}
	for addr, holders := range m.floatingHolders() {
		isNew := slices.Contains(self.OtherAddrs, addr) && !slices.Contains(m.Self.OtherAddrs, addr)
		if isNew && len(holders) == 1 {
			gained = max(gained, holders[0].Gained+1)
		}
	}
	return gained
}

// SettleFloatingAddrs takes each address that just two peers list from the one that had it first. More
// holders than that, or this node among them, mean a private address such as that of Docker's bridge.
func (m *Mesh) SettleFloatingAddrs() {
	for addr, holders := range m.floatingHolders() {
		hasMoved := len(holders) == 2 && holders[0].Gained != holders[1].Gained
		if !hasMoved || slices.Contains(m.Self.OtherAddrs, addr) {
			continue
		}
		former := slices.MinFunc(holders, func(a, b *Node) int { return cmp.Compare(a.Gained, b.Gained) })
		former.OtherAddrs = slices.DeleteFunc(slices.Clone(former.OtherAddrs), func(other netip.Addr) bool { return other == addr })
		if len(former.OtherAddrs) == 0 {
			former.OtherAddrs = nil // That is how it reads back from a file.
		}
	}
}

// floatingHolders returns the peers that list each address among their OtherAddrs.
func (m Mesh) floatingHolders() map[netip.Addr][]*Node {
	holders := map[netip.Addr][]*Node{}
	for i := range m.Peers {
		for _, addr := range m.Peers[i].OtherAddrs {
			holders[addr] = append(holders[addr], &m.Peers[i])
		}
	}
	return holders
}
