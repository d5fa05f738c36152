package ledger

import (
	"net/netip"

	"nomad-bridge-cni/internal/model"
)

// Successors returns those of rec's addresses that another attachment has now, each with that
// attachment's key. It looks at all networks, because the kernel's rules and connections name
// only the address, and a renamed network gives out the same addresses again.
//
// A dead attachment is no successor. It has nothing that a teardown could harm, and sparing it
// would leave rec's connections to the address's next owner.
func (s Store) Successors(rec *model.Attachment) (map[netip.Addr]model.Key, error) {
	digest := s.Digest()
	if digest == nil {
		return s.successorsInRecords(rec)
	}
	own := map[string]netip.Addr{}
	for _, addr := range rec.Addrs() {
		own[addr.String()] = addr
	}
	key := rec.Key()
	successors := map[netip.Addr]model.Key{}
	for e := range digest.entries() {
		if !e.running() || e.is(key) {
			continue
		}
		for text := range items(e.addrs) {
			if addr, shared := own[string(text)]; shared {
				successors[addr] = model.Key(e.key)
			}
		}
	}
	return successors, nil
}

// successorsInRecords serves while there is no digest, because another call is changing the ledger or
// was killed doing so. Records do not say who is dead, so all count but those that came before rec.
func (s Store) successorsInRecords(rec *model.Attachment) (map[netip.Addr]model.Key, error) {
	newestFirst, _, err := s.All(Ready)
	if err != nil {
		return nil, err
	}
	successors := map[netip.Addr]model.Key{}
	for _, other := range newestFirst {
		if other.Key() == rec.Key() || other.Order < rec.Order {
			continue
		}
		for _, addr := range other.Addrs() {
			if rec.Has(addr) && successors[addr] == "" {
				successors[addr] = other.Key()
			}
		}
	}
	return successors, nil
}
