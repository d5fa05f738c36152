package conntrack

import (
	"bytes"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	procTable = "/proc/thread-self/net/nf_conntrack"
	// maxProcEntries is the number of entries beyond which the text is slower than a walk.
	maxProcEntries = 512
)

// readProcTable returns the flows that the filter selects from the kernel's text listing, which
// not every kernel has. ok is false unless they are certain to be all.
//
// A walk takes milliseconds however few hash buckets are in use, while the listing locks none.
// On a host with two processors and a small table, walking instead makes an ADD with UDP ports
// and delegates, and its DEL, 5% slower, although a Watch runs the walk beside their other work.
//
// The listing may skip an entry when another is deleted meanwhile. That deleted entry would be
// in the first reading and not in the second, so two equal readings that match the kernel's own
// count are whole.
func (f Filter) readProcTable() (flows []Connection, ok bool) {
	first, ok := f.readListing()
	if !ok {
		return nil, false
	}
	second, ok := f.readListing()
	whole := ok && slices.EqualFunc(first.entries, second.entries, bytes.Equal) && len(second.entries) == countEntries()
	return second.flows, whole
}

// listing is one reading of the text.
type listing struct {
	// entries has the text of every entry's original direction, which identifies it.
	entries [][]byte
	// flows are those that the filter selects.
	flows []Connection
}

func (f Filter) readListing() (l listing, ok bool) {
	text, err := os.ReadFile(procTable)
	if err != nil {
		return listing{}, false
	}
	return f.parseListing(text)
}

// parseListing fails if it cannot make sense of a flow, or if one that it selects is in a zone.
func (f Filter) parseListing(text []byte) (l listing, ok bool) {
	for line := range bytes.Lines(text) {
		// The head has the protocol and a timer. The original direction comes next.
		head, tuples, _ := bytes.Cut(line, []byte(" src="))
		original, reply, _ := bytes.Cut(tuples, []byte(" src="))
		l.entries = append(l.entries, original)
		if !bytes.Contains(head, []byte(" udp ")) {
			continue
		}
		flow := Connection{Protocol: unix.IPPROTO_UDP}
		flow.Original, ok = parseProcTuple(original)
		if !ok {
			return listing{}, false
		}
		src := flow.Original.Src.Addr()
		inFamilies := (src.Is4() && f.IPv4) || (src.Is6() && f.IPv6)
		if !inFamilies || !f.selects(flow) {
			continue
		}
		flow.Reply, ok = parseProcTuple(reply)
		zoned := bytes.Contains(line, []byte(" zone")) && !bytes.Contains(line, []byte(" zone=0 "))
		if !ok || zoned {
			return listing{}, false
		}
		flow.Replied = !bytes.Contains(line, []byte("[UNREPLIED]"))
		flow.key = udpKey(flow.Original)
		l.flows = append(l.flows, flow)
	}
	return l, true
}

// parseProcTuple reads "192.0.2.1 dst=192.0.2.2 sport=1 dport=2", whatever follows.
func parseProcTuple(text []byte) (t Tuple, ok bool) {
	words := strings.Fields(string(text))
	if len(words) < 4 {
		return t, false
	}
	t.Src = parseAddrPort(words[0], strings.TrimPrefix(words[2], "sport="))
	t.Dst = parseAddrPort(strings.TrimPrefix(words[1], "dst="), strings.TrimPrefix(words[3], "dport="))
	return t, t.Src.IsValid() && t.Dst.IsValid()
}

// parseAddrPort returns a value that is not valid if either part is malformed.
func parseAddrPort(addr, port string) netip.AddrPort {
	number, err := strconv.ParseUint(port, 10, 16)
	if err != nil {
		return netip.AddrPort{}
	}
	parsed, _ := netip.ParseAddr(addr)
	return netip.AddrPortFrom(parsed, uint16(number))
}
