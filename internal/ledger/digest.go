package ledger

import (
	"encoding/json"
	"iter"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// digestEnd closes the file, and names its format.
const digestEnd = "end 1"

// Digest is a cache that spares a call from reading every record and rule. It
// says: when the ruleset had this stamp, the kernel matched these attachments.
//
// It is deleted before the Ready shelf or the rules change and written after,
// so a crash in between costs one full comparison.
type Digest struct {
	// Stamp identifies the state of the ruleset. Empty means unknown.
	Stamp string      `json:"stamp"`
	Host  model.Links `json:"host"`
	// Links holds the indexes of Host's links. One that was made anew has lost
	// its ports and routes.
	Links   map[string]int `json:"links"`
	Entries []Entry        `json:"-"`
}

// Entry is one attachment. Its lists stay text, since most are never looked at.
type Entry struct {
	// Key is StockKey for a container that has port rules but no record.
	Key          Key
	Network      string
	addrs, ports string
}

// StockKey is no attachment's key.
const StockKey Key = "-"

// NewEntry summarises an attachment.
func NewEntry(key Key, network string, addrs []netip.Addr, mappings []portmap.Mapping) Entry {
	var addrText, portText []byte
	for _, addr := range addrs {
		addrText = append(addr.AppendTo(addrText), ',')
	}
	for _, m := range mappings {
		portText = append(append(portText, portToken(m)...), ',')
	}
	return Entry{key, network, string(addrText), string(portText)}
}

func portToken(m portmap.Mapping) string {
	return strconv.Itoa(int(m.HostPort)) + string(m.Protocol[:min(1, len(m.Protocol))])
}

func items(list string) iter.Seq[string] {
	return strings.FieldsFuncSeq(list, func(r rune) bool { return r == ',' })
}

// HasPorts reports whether the attachment's mappings are in the kernel.
func (e Entry) HasPorts() bool { return e.ports != "" }

// Entry returns the entry of key.
func (d *Digest) Entry(key Key) (Entry, bool) {
	if i := slices.IndexFunc(d.Entries, func(e Entry) bool { return e.Key == key }); i >= 0 {
		return d.Entries[i], true
	}
	return Entry{}, false
}

// Drop removes the entry of key.
func (d *Digest) Drop(key Key) {
	d.Entries = slices.DeleteFunc(d.Entries, func(e Entry) bool { return e.Key == key })
}

// Contested reports whether an attachment other than key has one of the
// mappings' protocols and port numbers, on any host address.
func (d *Digest) Contested(key Key, mappings []portmap.Mapping) bool {
	wanted := make(map[string]bool, len(mappings))
	for _, m := range mappings {
		wanted[portToken(m)] = true
	}
	return len(wanted) > 0 && slices.ContainsFunc(d.Entries, func(e Entry) bool {
		for port := range items(e.ports) {
			if wanted[port] && e.Key != key {
				return true
			}
		}
		return false
	})
}

// StockLeadsTo reports whether stock rules without a record name one of addrs.
func (d *Digest) StockLeadsTo(addrs []netip.Addr) bool {
	return slices.ContainsFunc(d.Entries, func(e Entry) bool {
		return e.Key == StockKey && slices.ContainsFunc(addrs, func(a netip.Addr) bool { return strings.Contains(","+e.addrs, ","+a.String()+",") })
	})
}

// Holders returns who has each address of a network. d may be nil.
func (d *Digest) Holders(network string) map[netip.Addr]Key {
	if d == nil {
		return nil
	}
	holders := make(map[netip.Addr]Key, len(d.Entries))
	for _, e := range d.Entries {
		if e.Network != network || e.Key == StockKey {
			continue
		}
		for text := range items(e.addrs) {
			if addr, err := netip.ParseAddr(text); err == nil {
				holders[addr] = e.Key
			}
		}
	}
	return holders
}

// Encode returns the file's content: a line of JSON, then a line for each entry.
func (d *Digest) Encode() []byte {
	out := append(config.Marshal(d), '\n')
	for _, e := range d.Entries {
		for _, field := range []string{string(e.Key), " ", e.Network, " ", e.addrs, " ", e.ports, "\n"} {
			out = append(out, field...)
		}
	}
	return append(out, digestEnd...)
}

// DecodeDigest returns nil unless data is a whole digest of this format.
func DecodeDigest(data []byte) *Digest {
	body, whole := strings.CutSuffix(string(data), "\n"+digestEnd)
	header, entries, _ := strings.Cut(body, "\n")
	d := &Digest{}
	if !whole || json.Unmarshal([]byte(header), d) != nil {
		return nil
	}
	for line := range strings.Lines(entries) {
		fields := strings.Split(strings.TrimSuffix(line, "\n"), " ")
		if len(fields) != 4 {
			return nil
		}
		d.Entries = append(d.Entries, Entry{Key(fields[0]), fields[1], fields[2], fields[3]})
	}
	return d
}

func (s Store) digestPath() string { return filepath.Join(s.Dir, "digest") }

// Digest returns the cache, or nil.
func (s Store) Digest() *Digest {
	data, _ := os.ReadFile(s.digestPath())
	return DecodeDigest(data)
}

// PutDigest needs the host lock.
func (s Store) PutDigest(d *Digest) error { return s.write(s.digestPath(), d.Encode()) }

// DeleteDigest needs the host lock.
func (s Store) DeleteDigest() error { return s.remove(s.digestPath()) }
