package ledger

import (
	"bytes"
	"net/netip"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// Holders returns the ready record that has each address of a network. If a running and a dead one
// have the same address, it is the running one.
func (s Store) Holders(network string) (map[netip.Addr]model.Key, error) {
	d, err := s.digestOfAddrs()
	if err != nil {
		return nil, err
	}
	holders := make(map[netip.Addr]model.Key, bytes.Count(d.lines, []byte{'\n'}))
	for e := range d.entries() {
		if string(e.network) != network {
			continue
		}
		for text := range items(e.addrs) {
			addr, err := netip.ParseAddr(string(text))
			if err != nil {
				continue
			}
			if e.running() || holders[addr] == "" {
				holders[addr] = model.Key(e.key)
			}
		}
	}
	return holders, nil
}

// digestOfAddrs returns the digest. There is none while another call is changing the ledger, or after
// one was killed doing so. It then makes one from the records, which has only their addresses.
func (s Store) digestOfAddrs() (*Digest, error) {
	if d := s.Digest(); d != nil {
		return d, nil
	}
	newestFirst, _, err := s.All(Ready)
	if err != nil {
		return nil, err
	}
	// Records do not say who is dead. If none counts as running, Holders picks the first, which is
	// the newest and so the likeliest to run.
	d := &Digest{}
	for _, rec := range newestFirst {
		d.Add(rec.In(model.Dead))
	}
	return d, nil
}

// PortSetsWith returns the port sets of the ready records that have one of these host ports, and
// perhaps others, newest first. A record that cannot be read has none.
func (s Store) PortSetsWith(mappings []portmap.Mapping) (sets []model.PortSet) {
	records, _ := s.getAll(Ready, s.keysThatMayMap(mappings))
	for _, rec := range records {
		sets = append(sets, rec.PortSets()...)
	}
	return sets
}

// keysThatMayMap returns the ready records that have one of these host ports. Without a digest it
// returns all.
func (s Store) keysThatMayMap(mappings []portmap.Mapping) (keys []model.Key) {
	d := s.Digest()
	if d == nil {
		keys, _ = s.Keys(Ready)
		return keys
	}
	ports := itemSetOf(portList(mappings))
	for e := range d.entries() {
		recorded := len(e.key) > 0
		if recorded && ports.hasAny(e.ports) {
			keys = append(keys, model.Key(e.key))
		}
	}
	return keys
}
