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
const digestEnd = "end 2"

// Digest is a cache that spares a call from reading every record and rule. It
// says: when the ruleset had this stamp, the kernel matched these attachments.
//
// It is deleted before the Ready shelf or the rules change and written after,
// so a crash in between costs one full comparison.
type Digest struct {
	// Stamp identifies the state of the ruleset. Empty means unknown.
	Stamp string      `json:"stamp"`
	Links model.Links `json:"host"`
	// Indexes are those of Links. One that was made anew has lost its ports and routes.
	Indexes map[string]int `json:"links"`
	// Firewalld means that it ran. Its start changes the stamp.
	Firewalld bool `json:"firewalld,omitempty"`
	entries   []entry
}

// entry is one container. Its lists stay text, since most are never looked at.
type entry struct {
	// key is empty for a container that has stock rules and no record.
	key     model.Key
	network string
	// revision is that of the record's copy of its network. It is empty unless
	// the record is in the phase Attached.
	revision     string
	addrs, ports string
}

func addrList(addrs []netip.Addr) string {
	var text []byte
	for _, addr := range addrs {
		text = append(addr.AppendTo(text), ',')
	}
	return string(text)
}

// portList leaves out the host addresses, so any two mappings of a port collide.
func portList(mappings []portmap.Mapping) string {
	var text []byte
	for _, m := range mappings {
		text = append(append(strconv.AppendInt(text, int64(m.HostPort), 10), m.Protocol[:min(1, len(m.Protocol))]...), ',')
	}
	return string(text)
}

func items(list string) iter.Seq[string] {
	return strings.FieldsFuncSeq(list, func(r rune) bool { return r == ',' })
}

// Add notes a record, if it is one of the Ready shelf.
func (d *Digest) Add(rec *model.Attachment) {
	e := entry{key: rec.Key(), network: rec.Network.Name, addrs: addrList(rec.Addrs())}
	switch rec.Phase {
	case model.Attached:
		e.revision, e.ports = rec.Network.Revision(), portList(rec.Ports.Mappings)
	case model.Dead:
	default:
		return
	}
	d.entries = append(d.entries, e)
}

// AddStock notes a container that has stock rules and no record.
func (d *Digest) AddStock(addrs []netip.Addr, mappings []portmap.Mapping) {
	d.entries = append(d.entries, entry{addrs: addrList(addrs), ports: portList(mappings)})
}

// Drop removes the entry of key.
func (d *Digest) Drop(key model.Key) {
	d.entries = slices.DeleteFunc(d.entries, func(e entry) bool { return e.key == key })
}

// Attached reports whether the kernel has the attachment's rules.
func (d *Digest) Attached(key model.Key) bool {
	return slices.ContainsFunc(d.entries, func(e entry) bool { return e.key == key && e.revision != "" })
}

// Sample returns one attachment, other than except, for each distinct copy of a
// network. They ask of the shared state all that the rest do.
func (d *Digest) Sample(except model.Key) (keys []model.Key) {
	seen := map[string]bool{"": true}
	for _, e := range d.entries {
		if !seen[e.revision] && e.key != except {
			seen[e.revision], keys = true, append(keys, e.key)
		}
	}
	return keys
}

// Overlaps reports whether another container has one of rec's addresses or host
// ports, or another attachment of its container may share its iptables chain.
func (d *Digest) Overlaps(rec *model.Attachment) bool {
	own := map[string]bool{}
	for item := range items(addrList(rec.Addrs()) + portList(rec.Ports.Mappings)) {
		own[item] = true
	}
	key, sibling := rec.Key(), rec.ContainerID+"@"
	return slices.ContainsFunc(d.entries, func(e entry) bool {
		for _, list := range []string{e.addrs, e.ports} {
			for item := range items(list) {
				if own[item] && e.key != key {
					return true
				}
			}
		}
		return rec.Ports.Backend == model.IPTables && e.ports != "" && e.key != key && strings.HasPrefix(string(e.key), sibling)
	})
}

// Holders returns the ready record that has each address of a network: a running
// one, if a dead one has it too.
func (s Store) Holders(network string) (map[netip.Addr]model.Key, error) {
	d := s.Digest()
	if d == nil { // another call is between two states, or was killed there
		records, _, err := s.All(Ready)
		if err != nil {
			return nil, err
		}
		d = &Digest{}
		for _, rec := range records { // the newest is the likeliest to run
			d.Add(rec.In(model.Dead))
		}
	}
	holders := make(map[netip.Addr]model.Key, len(d.entries))
	for _, e := range d.entries {
		for text := range items(e.addrs) {
			if addr, err := netip.ParseAddr(text); err == nil && e.network == network && (holders[addr] == "" || e.revision != "") {
				holders[addr] = e.key
			}
		}
	}
	return holders, nil
}

// encode returns a line of JSON, then a line for each entry.
func (d *Digest) encode() []byte {
	out := append(config.Marshal(d), '\n')
	for _, e := range d.entries {
		for _, field := range []string{string(e.key), " ", e.network, " ", e.revision, " ", e.addrs, " ", e.ports, "\n"} {
			out = append(out, field...)
		}
	}
	return append(out, digestEnd...)
}

// decodeDigest returns nil unless data is a whole digest of this format.
func decodeDigest(data []byte) *Digest {
	body, whole := strings.CutSuffix(string(data), "\n"+digestEnd)
	header, entries, _ := strings.Cut(body, "\n")
	d := &Digest{}
	if !whole || json.Unmarshal([]byte(header), d) != nil {
		return nil
	}
	for line := range strings.Lines(entries) {
		fields := strings.Split(strings.TrimSuffix(line, "\n"), " ")
		if len(fields) != 5 {
			return nil
		}
		d.entries = append(d.entries, entry{model.Key(fields[0]), fields[1], fields[2], fields[3], fields[4]})
	}
	return d
}

func (s Store) digestPath() string { return filepath.Join(s.Dir, "digest") }

// Digest returns the cache, or nil.
func (s Store) Digest() *Digest {
	data, _ := os.ReadFile(s.digestPath())
	return decodeDigest(data)
}

// PutDigest needs the host lock.
func (s Store) PutDigest(d *Digest) error { return s.write(s.digestPath(), d.encode()) }

// DeleteDigest needs the host lock.
func (s Store) DeleteDigest() error { return s.remove(s.digestPath()) }
