package ledger

import (
	"bytes"
	"encoding/json"
	"fmt"
	"iter"
	"net/netip"
	"slices"
	"strconv"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/portmap"
)

// The digest's file has these parts, with a newline between each two:
//
//	the Digest as JSON, which leaves out the next three
//	the length of its Owners in bytes
//	the Owners, as they are
//	a line for each container, such as "web@eth0 apps 5f2c9e0b41d7a386 172.26.80.2, 8080t,53u,"
//	digestEnd
//
// Every call reads it, and needs few of its lines. So they stay text, and are cut up without copying.

// digestEnd closes the file, and names its format. Raise it also when the same records come
// to ask for other rules, so that the first call after an upgrade compares everything.
const digestEnd = "end 5"

func (d *Digest) encode() []byte {
	ownersLength := fmt.Appendf(nil, "\n%d\n", len(d.Owners))
	return slices.Concat[[]byte](config.Marshal(d), ownersLength, d.Owners, []byte{'\n'}, d.lines, []byte(digestEnd))
}

// decodeDigest returns nil unless data is a whole digest of this format.
func decodeDigest(data []byte) *Digest {
	if !bytes.HasSuffix(data, []byte("\n"+digestEnd)) {
		return nil
	}
	rest := data[:len(data)-len(digestEnd)]
	fields, rest := cut(rest, '\n')
	lengthText, rest := cut(rest, '\n')

	d := &Digest{}
	if err := json.Unmarshal(fields, d); err != nil {
		return nil
	}
	length, err := strconv.Atoi(string(lengthText))
	fits := err == nil && length >= 0 && length < len(rest)
	if !fits || rest[length] != '\n' {
		return nil
	}
	d.Owners = slices.Clip(rest[:length])
	d.lines = rest[length+1:]
	for line := range bytes.Lines(d.lines) {
		if bytes.Count(line, []byte{' '}) != entryFields-1 {
			return nil
		}
	}
	return d
}

// entry is one container's line, cut into its fields. A space stands between each two.
type entry struct {
	// key is empty for a container that has stock rules and no record.
	key     []byte
	network []byte
	// revision is that of the record's copy of its network. It is empty unless
	// the record is in the phase Attached.
	revision []byte
	// addrs and ports are lists, in which a comma ends each item.
	addrs []byte
	ports []byte
}

const entryFields = 5

// is reports whether the entry is that of an attachment.
func (e entry) is(key model.Key) bool { return string(e.key) == string(key) }

// running reports whether the entry is that of a record in the phase Attached.
func (e entry) running() bool { return len(e.revision) > 0 }

func (d *Digest) addEntry(key model.Key, network, revision, addrs, ports string) {
	d.lines = fmt.Appendf(d.lines, "%s %s %s %s %s\n", key, network, revision, addrs, ports)
}

func (d *Digest) entries() iter.Seq[entry] {
	return func(yield func(entry) bool) {
		for rest := d.lines; len(rest) > 0; {
			var line []byte
			line, rest = cut(rest, '\n')
			if !yield(parseEntry(line)) {
				return
			}
		}
	}
}

func parseEntry(line []byte) (e entry) {
	e.key, line = cut(line, ' ')
	e.network, line = cut(line, ' ')
	e.revision, line = cut(line, ' ')
	e.addrs, e.ports = cut(line, ' ')
	return e
}

// cut is bytes.Cut for a separator of one byte.
func cut(text []byte, separator byte) (before, after []byte) {
	at := bytes.IndexByte(text, separator)
	if at < 0 {
		return text, nil
	}
	return text[:at], text[at+1:]
}

func addrList(addrs []netip.Addr) string {
	var text []byte
	for _, addr := range addrs {
		text = addr.AppendTo(text)
		text = append(text, ',')
	}
	return string(text)
}

// portList spells each mapping as its host port and its protocol's first letter. It leaves out the
// host addresses, so any two mappings of a port seem to collide.
func portList(mappings []portmap.Mapping) string {
	var text []byte
	for _, m := range mappings {
		text = strconv.AppendInt(text, int64(m.HostPort), 10)
		if m.Protocol != "" {
			text = append(text, m.Protocol[0])
		}
		text = append(text, ',')
	}
	return string(text)
}

// items returns those of a list of addresses or ports.
func items(list []byte) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for rest := list; len(rest) > 0; {
			var item []byte
			item, rest = cut(rest, ',')
			if !yield(item) {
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
