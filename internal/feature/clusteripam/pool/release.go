package pool

import (
	"context"
	"maps"
	"net/netip"
	"slices"
)

// Entry is an address with its lease.
type Entry struct {
	Addr netip.Addr `json:"address"`
	Lease
}

// drop ends a holder's leases in the blocks of addrs. An address stays reserved if
// the lease's name stands for it.
func (p *Pool) drop(ctx context.Context, lease Lease, addrs []netip.Addr) error {
	var reserved []netip.Addr
	if !lease.Name.IsZero() && len(addrs) > 0 {
		// This write keeps a late one from binding the name to an address freed below.
		_, err := update(ctx, p, p.namePath(lease.Name), func(b *binding, _ uint64) error {
			b.Name = lease.Name
			reserved = b.Addrs
			return nil
		})
		if err != nil {
			return err
		}
	}
	for _, addr := range addrs {
		_, err := p.updateBlock(ctx, addr, func(b *block) error {
			for addr, held := range b.Leases {
				switch {
				case held.Holder.Claim != lease.Holder.Claim:
				case slices.Contains(reserved, addr):
					b.Leases[addr] = Lease{Name: held.Name}
				default:
					delete(b.Leases, addr)
				}
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// Entries returns every lease, in the order of their addresses.
func (p *Pool) Entries(ctx context.Context) ([]Entry, error) {
	paths, err := p.Cluster.List(ctx, p.blockDir())
	if err != nil {
		return nil, err
	}
	return p.entriesIn(ctx, slices.Sorted(maps.Keys(paths)))
}

// entriesIn is Entries for the blocks at some paths.
func (p *Pool) entriesIn(ctx context.Context, paths []string) ([]Entry, error) {
	var entries []Entry
	for _, path := range paths {
		b, _, err := load[block](ctx, p, path)
		if err != nil {
			return nil, err
		}
		for addr, lease := range b.Leases {
			entries = append(entries, Entry{addr, lease})
		}
	}
	slices.SortFunc(entries, func(a, b Entry) int { return a.Addr.Compare(b.Addr) })
	return entries, nil
}

// Release takes an address from the entry's holder without asking for proof. If the
// address has changed hands since the entry was read, it stays with its new holder.
func (p *Pool) Release(ctx context.Context, entry Entry) error {
	if !entry.Held() {
		return nil
	}
	return p.drop(ctx, entry.Lease, []netip.Addr{entry.Addr})
}

// Forget ends the reservation of a released entry, and of its name.
func (p *Pool) Forget(ctx context.Context, entry Entry) error {
	if entry.Name.IsZero() {
		return nil
	}
	_, err := update(ctx, p, p.namePath(entry.Name), func(b *binding, _ uint64) error {
		b.Name = entry.Name
		b.Addrs = slices.DeleteFunc(b.Addrs, func(addr netip.Addr) bool { return addr == entry.Addr })
		return nil
	})
	if err != nil {
		return err
	}
	return p.unreserve(ctx, entry.Name, entry.Addr)
}

// unreserve frees an address if it is reserved for the name, and has no holder.
func (p *Pool) unreserve(ctx context.Context, name Name, addr netip.Addr) error {
	_, err := p.updateBlock(ctx, addr, func(b *block) error {
		if b.Leases[addr] == (Lease{Name: name}) {
			delete(b.Leases, addr)
		}
		return nil
	})
	return err
}
