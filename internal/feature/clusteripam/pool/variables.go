package pool

import (
	"context"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/nomad"
)

// Root starts the path of every variable.
const Root = "nomad-cluster-ipam/"

// block holds the leases of blockSize neighbouring addresses.
type block struct {
	Leases map[netip.Addr]Lease `json:"leases,omitempty"`
	// Last is the address that was handed out last. The next comes after it, so that
	// a freed address rests for as long as possible.
	Last netip.Addr `json:"last,omitzero"`
	// Full says that the last node to take an address here saw no other in its
	// ranges, and that none has been freed since.
	Full bool `json:"full,omitempty"`
}

func (b *block) put(addr netip.Addr, lease Lease) {
	if b.Leases == nil {
		b.Leases = map[netip.Addr]Lease{}
	}
	b.Leases[addr] = lease
}

// binding says which addresses a name stands for.
type binding struct {
	Name  Name         `json:"name"`
	Addrs []netip.Addr `json:"addresses,omitempty"`
}

func bindingOf(name Name, addrs []netip.Addr) binding {
	return binding{name, slices.SortedFunc(slices.Values(addrs), netip.Addr.Compare)}
}

func (p *Pool) dir() string { return nomad.Dir(Root, p.Network) }

func (p *Pool) blockDir() string { return p.dir() + "blocks/" }

func (p *Pool) blockPath(addr netip.Addr) string {
	return p.blockDir() + nomad.Addr(blockOf(addr))
}

func (p *Pool) namePath(name Name) string { return p.dir() + "names/" + nomad.Digest(name.String()) }

func (p *Pool) fullPath() string { return p.dir() + "full" }

// MarkerPath returns the path of a variable that is one node's own.
func (p *Pool) MarkerPath(node string) string { return p.dir() + "nodes/" + nomad.Digest(node) }

func load[T any](ctx context.Context, p *Pool, path string) (value T, index uint64, err error) {
	return nomad.Load[T](ctx, p.Cluster, path)
}

func update[T any](ctx context.Context, p *Pool, path string, change func(value *T, index uint64) error) (uint64, error) {
	return nomad.Update(ctx, p.Cluster, p.Rand, path, change)
}
