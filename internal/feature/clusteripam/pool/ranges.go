package pool

import (
	"iter"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/model"
)

// blockSize is how many addresses share a variable. It leaves each lease 1 KiB of
// the 64 KiB that Nomad allows. It is part of the stored format.
const blockSize = 64

// Set is a list of ranges, from which an attachment gets one address.
type Set []model.Range

// Find returns the range that may lease addr. No range leases a gateway.
func (s Set) Find(addr netip.Addr) (found model.Range, ok bool) {
	for _, r := range s {
		if addr == r.Gateway {
			return model.Range{}, false
		}
		if r.Contains(addr) {
			found, ok = r, true
		}
	}
	return found, ok
}

// Has reports whether the set may lease addr.
func (s Set) Has(addr netip.Addr) bool {
	_, ok := s.Find(addr)
	return ok
}

// among returns the first of addrs that the set may lease, or the zero address.
func (s Set) among(addrs []netip.Addr) netip.Addr {
	if i := slices.IndexFunc(addrs, s.Has); i >= 0 {
		return addrs[i]
	}
	return netip.Addr{}
}

func (s Set) String() string {
	spans := make([]string, len(s))
	for i, r := range s {
		spans[i] = r.First.String() + "-" + r.Last.String()
	}
	return strings.Join(spans, ",")
}

// blockOf returns the first address of addr's block, which names the block. Blocks
// are aligned whatever the ranges say, so nodes whose conflists differ still agree
// on where an address's owner is written.
func blockOf(addr netip.Addr) netip.Addr { return atOffset(addr, 0) }

func atOffset(addr netip.Addr, offset byte) netip.Addr {
	octets := addr.AsSlice()
	last := &octets[len(octets)-1]
	*last = *last&^(blockSize-1) | offset
	addr, _ = netip.AddrFromSlice(octets)
	return addr
}

// blocks yields, in order, each block that the set touches. For IPv6 that may be
// more than anyone can wait for.
func (s Set) blocks() iter.Seq[netip.Addr] {
	return func(yield func(netip.Addr) bool) {
		seen := map[netip.Addr]bool{}
		for _, r := range s {
			for base := blockOf(r.First); base.IsValid() && base.Compare(r.Last) <= 0; base = atOffset(base, blockSize-1).Next() {
				if !seen[base] && !yield(base) {
					return
				}
				seen[base] = true
			}
		}
	}
}

// within returns the set's addresses in one block.
func (s Set) within(base netip.Addr) []netip.Addr {
	var addrs []netip.Addr
	for offset := range byte(blockSize) {
		if addr := atOffset(base, offset); s.Has(addr) {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}
