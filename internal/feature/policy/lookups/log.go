package lookups

import (
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/files"
)

const (
	// An address lasts for its TTL within these bounds. Many programs keep one for longer than they should.
	shortest, longest = time.Hour, 7 * 24 * time.Hour
	// slack is added to that time, so that a repeat of the same answer within it needs no write.
	slack = 15 * time.Minute
)

// Log is one container's file, with its content in memory. It is not safe for concurrent use.
type Log struct {
	path    string
	byAddr  map[netip.Addr][]entry
	entries int
	// lines and size are what the file has, if it is as this Log has left it.
	lines int
	size  int64
}

// Open reads a container's file, if it has one.
func (d Dir) Open(container string) *Log {
	l := &Log{path: d.path(container), byAddr: map[netip.Addr][]entry{}}
	data, _ := files.ReadRaw(l.path)
	for line := range strings.Lines(string(data)) {
		if e, ok := parseEntry(line); ok {
			l.put(e)
			l.lines++
			l.size += int64(len(line))
		}
	}
	return l
}

// find returns the entry of a name and an address, or nil.
func (l *Log) find(name string, addr netip.Addr) *entry {
	list := l.byAddr[addr]
	if at := slices.IndexFunc(list, func(e entry) bool { return e.name == name }); at >= 0 {
		return &list[at]
	}
	return nil
}

func (l *Log) put(e entry) {
	if known := l.find(e.name, e.addr); known != nil {
		known.ends = e.ends
		return
	}
	l.byAddr[e.addr] = append(l.byAddr[e.addr], e)
	l.entries++
}

// All returns every lookup, and no refusal.
func (l *Log) All() (all []spec.Lookup) {
	now := ledger.Now()
	for addr := range l.byAddr {
		if addr.IsValid() {
			all = l.appendLookups(all, addr, now)
		}
	}
	return all
}

func (l *Log) appendLookups(list []spec.Lookup, addr netip.Addr, now time.Duration) []spec.Lookup {
	for _, e := range l.byAddr[addr] {
		list = append(list, e.lookupAt(now))
	}
	return list
}

// Answer is what the resolver has found for a name.
type Answer struct {
	Name  string
	Addrs []netip.Addr
	TTL   time.Duration
}

// entriesAt returns the entries that an answer calls for, without their slack.
func (a Answer) entriesAt(now time.Duration) (entries []entry) {
	ends := now + min(max(a.TTL, shortest), longest)
	for _, addr := range a.Addrs[:min(len(a.Addrs), Kept)] {
		entries = append(entries, entry{name: a.Name, addr: addr, ends: ends})
	}
	return entries
}

// covers reports whether the Log has an entry for at least as long.
func (l *Log) covers(e entry) bool {
	known := l.find(e.name, e.addr)
	return known != nil && known.ends >= e.ends
}

// IsNew reports whether Add would change anything.
func (l *Log) IsNew(answer Answer) bool {
	return slices.ContainsFunc(answer.entriesAt(ledger.Now()), func(e entry) bool { return !l.covers(e) })
}

// Add notes an answer. It returns all lookups of each address for which something has changed, which
// mostly are none. Those that have had to make room are among them, with no time left.
func (l *Log) Add(answer Answer, worth Worth) (changed []spec.Lookup) {
	if !l.IsNew(answer) {
		return nil
	}
	now := ledger.Now()
	entries := answer.entriesAt(now)
	// Room is made first, since that may take some of this answer's own addresses.
	var evicted []entry
	if l.entries+len(entries) > Limit {
		evicted = l.trim(worth, now)
	}
	news := slices.DeleteFunc(entries, l.covers)
	for i := range news {
		news[i].ends += slack
		l.put(news[i])
	}
	l.store(news, len(evicted) > 0)

	touched := map[netip.Addr]bool{}
	for _, e := range slices.Concat(news, evicted) {
		touched[e.addr] = true
	}
	for addr := range touched {
		changed = l.appendLookups(changed, addr, now)
	}
	for _, e := range evicted {
		if l.find(e.name, e.addr) == nil {
			changed = append(changed, spec.Lookup{Name: e.name, Addr: e.addr})
		}
	}
	return changed
}

// Intact reports whether the file is as this Log has left it.
func (l *Log) Intact() bool {
	var stat unix.Stat_t
	_ = unix.Stat(l.path, &stat) // A missing file is as good as an empty one.
	return stat.Size == l.size
}

// store appends some entries that have been put. It writes the whole file instead if others have been
// removed, or if the file is damaged or mostly out of date.
//
// A full disk must not stop a container's DNS, so an error only leaves the file not Intact.
func (l *Log) store(news []entry, removed bool) {
	const spareLines = 64
	if removed || l.lines > 2*l.entries+spareLines || l.size == 0 || !l.Intact() {
		l.Rewrite()
		return
	}
	var text []byte
	for _, e := range news {
		text = e.appendTo(text)
	}
	l.lines += len(news)
	l.size += int64(len(text))
	_ = files.WriteRaw(l.path, unix.O_APPEND, text)
}

// Rewrite replaces the file with what the Log has in memory.
func (l *Log) Rewrite() {
	var text []byte
	for _, list := range l.byAddr {
		for _, e := range list {
			text = e.appendTo(text)
		}
	}
	l.lines = l.entries
	l.size = int64(len(text))
	_ = os.MkdirAll(filepath.Dir(l.path), 0o700)
	_ = files.Replace(l.path, text, 0o600)
}
