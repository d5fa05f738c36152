package catalog

import (
	"crypto/sha256"
	"encoding/binary"
	"net/netip"

	"nomad-bridge-cni/internal/model"
)

// pool hands out the addresses of one range, all but its first and its last.
type pool struct {
	prefix netip.Prefix
	size   uint32
	taken  map[netip.Addr]bool
}

func newPool(prefix netip.Prefix) *pool {
	const mostBits = 31 // Of a larger range only the start is used.
	bits := min(prefix.Addr().BitLen()-prefix.Bits(), mostBits)
	return &pool{prefix: prefix, size: 1<<bits - 2, taken: map[netip.Addr]bool{}}
}

// Capacity returns how many services can have an address of a range.
func Capacity(prefix netip.Prefix) int { return min(int(newPool(prefix).size), MostServices) }

func (p *pool) family() model.Family { return model.FamilyOf(p.prefix.Addr()) }

func (p *pool) isFree(addr netip.Addr) bool { return p.prefix.Contains(addr) && !p.taken[addr] }

// take returns the address that a name hashes to, or else the next free one. So a service mostly has the same
// address on every node, and gets it again if the node loses its files.
func (p *pool) take(name Name) (addr netip.Addr, ok bool) {
	if len(p.taken) >= min(int(p.size), MostServices) {
		return addr, false
	}
	for index := name.Hash() % p.size; ; index = (index + 1) % p.size {
		addr = p.at(index)
		if !p.taken[addr] {
			p.taken[addr] = true
			return addr, true
		}
	}
}

func (p *pool) at(index uint32) netip.Addr {
	bytes := p.prefix.Addr().AsSlice()
	last := bytes[len(bytes)-4:]
	binary.BigEndian.PutUint32(last, binary.BigEndian.Uint32(last)+1+index)
	addr, _ := netip.AddrFromSlice(bytes)
	return addr
}

// Hash is the same for a name on every node and in every release.
func (n Name) Hash() uint32 {
	sum := sha256.Sum256([]byte(n.Namespace + "\x00" + n.Service))
	return binary.BigEndian.Uint32(sum[:])
}
