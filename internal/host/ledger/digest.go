package ledger

import (
	"bytes"
	"encoding/json"
	"fmt"
	"iter"
	"net/netip"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/portmap"
)

// digestEnd closes the file, and names its format. Raise it also when the same records come
// to ask for other rules, so that the first call after an upgrade compares everything.
const digestEnd = "end 4"

// Digest is a cache that spares a call from reading every record and rule. It
// says: when the ruleset had this stamp, the kernel matched these attachments.
//
// It is deleted before the Ready folder or the rules change and written after,
// so a crash in between costs one full comparison.
type Digest struct {
	// Stamp identifies the state of the ruleset. Empty means unknown.
	Stamp string      `json:"stamp"`
	Links model.Links `json:"host"`
	// Indexes are those of Links. One that was made anew has lost its ports and routes.
	Indexes map[string]int `json:"links"`
	// Firewalld means that it ran. Its start changes the stamp.
	Firewalld bool `json:"firewalld,omitempty"`
	// Owners counts the owners of each element of our nftables sets.
	Owners nft.Owners `json:"-"`
	// lines has one for each entry. They stay text, since a call needs few of them.
	lines []byte
}

// entry is one container: the fields of its line, which has a space between each two.
type entry struct {
	// key is empty for a container that has stock rules and no record.
	key, network []byte
	// revision is that of the record's copy of its network. It is empty unless
	// the record is in the phase Attached.
	revision     []byte
	addrs, ports []byte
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

func items(list []byte) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for len(list) > 0 {
			if !yield(cutField(&list, ',')) {
				return
			}
		}
	}
}

// itemSet holds the items of a list.
type itemSet map[string]bool

func itemSetOf(list string) itemSet {
	set := itemSet{}
	for item := range items([]byte(list)) {
		set[string(item)] = true
	}
	return set
}

func (s itemSet) hasAny(list []byte) bool {
	for item := range items(list) {
		if s[string(item)] {
			return true
		}
	}
	return false
}

// cutField takes from text what comes before the separator, and the separator.
func cutField(text *[]byte, separator byte) []byte {
	field := *text
	if end := bytes.IndexByte(field, separator); end >= 0 {
		*text = field[end+1:]
		return field[:end]
	}
	*text = nil
	return field
}

func (d *Digest) entries() iter.Seq[entry] {
	return func(yield func(entry) bool) {
		for rest := d.lines; len(rest) > 0; {
			line := cutField(&rest, '\n')
			if !yield(entry{cutField(&line, ' '), cutField(&line, ' '), cutField(&line, ' '), cutField(&line, ' '), line}) {
				return
			}
		}
	}
}

// is reports whether the entry is that of an attachment.
func (e entry) is(key model.Key) bool { return string(e.key) == string(key) }

func (d *Digest) add(key model.Key, network, revision, addrs, ports string) {
	d.lines = append(append(d.lines, strings.Join([]string{string(key), network, revision, addrs, ports}, " ")...), '\n')
}

// Add notes a record, if it is one of the Ready folder.
func (d *Digest) Add(rec *model.Attachment) {
	switch rec.Phase {
	case model.Attached:
		d.add(rec.Key(), rec.Network.Name, rec.Network.Revision(), addrList(rec.Addrs()), portList(rec.Ports.Mappings))
	case model.Dead:
		d.add(rec.Key(), rec.Network.Name, "", addrList(rec.Addrs()), "")
	default:
	}
}

// AddStock notes a container that has stock rules and no record.
func (d *Digest) AddStock(addrs []netip.Addr, mappings []portmap.Mapping) {
	d.add("", "", "", addrList(addrs), portList(mappings))
}

// Drop removes the entry of key.
func (d *Digest) Drop(key model.Key) {
	kept, prefix := d.lines[:0], []byte(key+" ")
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
		if e.is(key) && len(e.revision) > 0 {
			return true
		}
	}
	return false
}

// Sample returns those of the keys that are attached, the running holders of the addresses, and
// besides those one attachment for each distinct copy of a network.
func (d *Digest) Sample(keys []model.Key, addrs []netip.Addr) (sample []model.Key) {
	asked := itemSetOf(addrList(addrs))
	for _, key := range keys {
		asked[string(key)] = true
	}
	revisions := map[string]bool{}
	for e := range d.entries() {
		switch {
		case len(e.revision) == 0:
		case asked[string(e.key)] || (len(addrs) > 0 && asked.hasAny(e.addrs)):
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
	key, sibling := rec.Key(), []byte(rec.ContainerID+"@")
	for e := range d.entries() {
		if e.is(key) {
			continue
		}
		if own.hasAny(e.addrs) || own.hasAny(e.ports) {
			return true
		}
		if rec.Ports.Backend == model.IPTables && len(e.ports) > 0 && bytes.HasPrefix(e.key, sibling) {
			return true
		}
	}
	return false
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
	holders := make(map[netip.Addr]model.Key, bytes.Count(d.lines, []byte{'\n'}))
	for e := range d.entries() {
		for text := range items(e.addrs) {
			if addr, err := netip.ParseAddr(string(text)); err == nil && string(e.network) == network && (len(e.revision) > 0 || holders[addr] == "") {
				holders[addr] = model.Key(e.key)
			}
		}
	}
	return holders, nil
}

// PortSetsWith returns those of the ready records that have one of these host ports, and
// perhaps others, newest first. A record that cannot be read has none.
func (s Store) PortSetsWith(mappings []portmap.Mapping) (sets []model.PortSet) {
	var keys []model.Key
	if d := s.Digest(); d == nil {
		keys, _ = s.Keys(Ready)
	} else {
		ports := itemSetOf(portList(mappings))
		for e := range d.entries() {
			if len(e.key) > 0 && ports.hasAny(e.ports) {
				keys = append(keys, model.Key(e.key))
			}
		}
	}
	records, _ := s.getAll(Ready, keys)
	for _, rec := range records {
		sets = append(sets, rec.PortSets()...)
	}
	return sets
}

// encode returns a line of JSON, a line with the length of the owners, those as they are, and then
// a line for each entry.
func (d *Digest) encode() []byte {
	ownersLength := fmt.Appendf(nil, "\n%d\n", len(d.Owners))
	return slices.Concat[[]byte](config.Marshal(d), ownersLength, d.Owners, []byte{'\n'}, d.lines, []byte(digestEnd))
}

// decodeDigest returns nil unless data is a whole digest of this format.
func decodeDigest(data []byte) *Digest {
	const separators = 4
	if !bytes.HasSuffix(data, []byte("\n"+digestEnd)) {
		return nil
	}
	rest := data[:len(data)-len(digestEnd)]
	d := &Digest{}
	if json.Unmarshal(cutField(&rest, '\n'), d) != nil {
		return nil
	}
	length, err := strconv.Atoi(string(cutField(&rest, '\n')))
	if err != nil || length < 0 || length >= len(rest) || rest[length] != '\n' {
		return nil
	}
	d.Owners = rest[:length:length]
	d.lines = rest[length+1:]
	for line := range bytes.Lines(d.lines) {
		if bytes.Count(line, []byte{' '}) != separators {
			return nil
		}
	}
	return d
}

func (s Store) digestPath() string { return filepath.Join(s.Dir, "digest") }

// Digest returns the cache, or nil.
func (s Store) Digest() *Digest {
	data, _ := files.ReadRaw(s.digestPath())
	return decodeDigest(data)
}

// PutDigest needs the host lock.
func (s Store) PutDigest(d *Digest) error { return s.Write(s.digestPath(), d.encode()) }

// DeleteDigest needs the host lock.
func (s Store) DeleteDigest() error { return s.Remove(s.digestPath()) }
