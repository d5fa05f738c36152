package ledger

import (
	"bytes"
	"net/netip"
	"path/filepath"

	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// Digest is a cache that spares a call from reading every record and rule. It says that the kernel
// matched these attachments when the ruleset had this Stamp.
//
// It is deleted before the Ready folder or the rules change and written after,
// so a crash in between costs one full comparison.
type Digest struct {
	// Stamp identifies the state of the ruleset. Empty means unknown.
	Stamp string `json:"stamp"`
	// Links are the shared links that the host had then.
	Links model.Links `json:"host"`
	// Indexes has their indexes, by name. A link with another index has been made anew, and has lost
	// its ports and routes.
	Indexes map[string]int `json:"links"`
	// Firewalld means that firewalld was running. Its start would change the stamp.
	Firewalld bool `json:"firewalld,omitempty"`
	// Owners counts the owners of each element of our nftables sets.
	Owners nft.Owners `json:"-"`
	// lines has one line for each container: see entry.
	lines []byte
}

// Add notes a record, if its phase is one of the Ready folder.
func (d *Digest) Add(rec *model.Attachment) {
	switch rec.Phase {
	case model.Attached:
		d.addEntry(rec.Key(), rec.Network.Name, rec.Network.Revision(), addrList(rec.Addrs()), portList(rec.Ports.Mappings))
	case model.Dead:
		d.addEntry(rec.Key(), rec.Network.Name, "", addrList(rec.Addrs()), "")
	case model.Adding, model.Removing:
	}
}

// AddStock notes a container that has stock rules and no record.
func (d *Digest) AddStock(addrs []netip.Addr, mappings []portmap.Mapping) {
	d.addEntry("", "", "", addrList(addrs), portList(mappings))
}

// Drop removes the entry of key.
func (d *Digest) Drop(key model.Key) {
	prefix := []byte(key + " ")
	kept := d.lines[:0]
	for line := range bytes.Lines(d.lines) {
		if !bytes.HasPrefix(line, prefix) {
			kept = append(kept, line...)
		}
	}
	d.lines = kept
}

// Attached reports whether the kernel has the attachment's rules.
func (d *Digest) Attached(key model.Key) bool {
	for e := range d.entries() {
		if e.is(key) && e.running() {
			return true
		}
	}
	return false
}

// Sample returns the running attachments that the fast path must read: those of the keys, those that
// have one of the addresses, and besides those one for each distinct copy of a network.
func (d *Digest) Sample(keys []model.Key, addrs []netip.Addr) (sample []model.Key) {
	askedKeys := map[string]bool{}
	for _, key := range keys {
		askedKeys[string(key)] = true
	}
	askedAddrs := itemSetOf(addrList(addrs))
	revisions := map[string]bool{}
	for e := range d.entries() {
		if !e.running() {
			continue
		}
		hasAskedAddr := len(addrs) > 0 && askedAddrs.hasAny(e.addrs)
		switch {
		case askedKeys[string(e.key)] || hasAskedAddr:
			sample = append(sample, model.Key(e.key))
		case !revisions[string(e.revision)]:
			revisions[string(e.revision)] = true
			sample = append(sample, model.Key(e.key))
		}
	}
	return sample
}

// Overlaps reports whether another container has one of rec's addresses or host
// ports, or another attachment of its container may share its iptables chain.
func (d *Digest) Overlaps(rec *model.Attachment) bool {
	own := itemSetOf(addrList(rec.Addrs()) + portList(rec.Ports.Mappings))
	key := rec.Key()
	sameContainer := []byte(rec.ContainerID + "@")
	for e := range d.entries() {
		if e.is(key) {
			continue
		}
		if own.hasAny(e.addrs) || own.hasAny(e.ports) {
			return true
		}
		mayShareChain := rec.Ports.Backend == model.IPTables && len(e.ports) > 0 && bytes.HasPrefix(e.key, sameContainer)
		if mayShareChain {
			return true
		}
	}
	return false
}

func (s Store) digestPath() string { return filepath.Join(s.Dir, "digest") }

// Digest returns the cache, or nil.
func (s Store) Digest() *Digest {
	data, _ := files.ReadRaw(s.digestPath())
	return decodeDigest(data)
}

// PutDigest replaces the cache. It needs the host lock.
func (s Store) PutDigest(d *Digest) error { return s.Write(s.digestPath(), d.encode()) }

// DeleteDigest deletes the cache, so that the next call compares everything. It needs the host lock.
func (s Store) DeleteDigest() error { return s.Remove(s.digestPath()) }
