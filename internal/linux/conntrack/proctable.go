package conntrack

import (
	"bytes"
	"math"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
)

const (
	procTable = "/proc/thread-self/net/nf_conntrack"
	// maxProcEntries is the number of entries beyond which the text is the slower way.
	maxProcEntries = 512
)

// readProcTable returns the flows in scope, if the table of count entries is small and
// could be read whole. A netlink dump locks every hash bucket, which takes milliseconds
// however few are in use; the text listing locks none.
//
// The listing may skip an entry when another is deleted meanwhile. That deleted
// entry would be in the first reading and not in the second, so two equal readings
// that match the kernel's own count are whole.
func (s Filter) readProcTable(count int) (flows []Flow, whole bool) {
	if count == 0 || count > maxProcEntries {
		return nil, count == 0
	}
	var readings [2][][]byte
	for i := range readings {
		text, err := os.ReadFile(procTable) // not every kernel has it
		if readings[i], flows, whole = s.scanProcTable(text); err != nil || !whole {
			return nil, false
		}
	}
	return flows, slices.EqualFunc(readings[0], readings[1], bytes.Equal) && len(readings[1]) == countEntries()
}

// scanProcTable returns what identifies each entry of the listing, and the flows in
// scope, unless it cannot make sense of one.
func (s Filter) scanProcTable(text []byte) (entries [][]byte, flows []Flow, ok bool) {
	for line := range bytes.Lines(text) {
		// The head has the protocol and a timer. The original direction comes next.
		head, tuples, _ := bytes.Cut(line, []byte(" src="))
		original, reply, _ := bytes.Cut(tuples, []byte(" src="))
		entries = append(entries, original)
		if !bytes.Contains(head, []byte(" udp ")) {
			continue
		}
		var flow Flow
		if flow.Original, ok = parseProcTuple(original); !ok {
			return nil, nil, false
		}
		src := flow.Original.Src.Addr()
		if !s.covers(src, flow.Original.Dst.Port()) || (src.Is4() && !s.IPv4) || (src.Is6() && !s.IPv6) {
			continue
		}
		zoned := bytes.Contains(line, []byte(" zone")) && !bytes.Contains(line, []byte(" zone=0 "))
		if flow.Reply, ok = parseProcTuple(reply); !ok || zoned {
			return nil, nil, false
		}
		flow.key = keyOf(flow.Original)
		flows = append(flows, flow)
	}
	return entries, flows, true
}

// parseProcTuple reads "192.0.2.1 dst=192.0.2.2 sport=1 dport=2", whatever follows.
func parseProcTuple(text []byte) (t Tuple, ok bool) {
	words := strings.Fields(string(text))
	if len(words) < 4 {
		return t, false
	}
	end := func(addr, port string) netip.AddrPort {
		parsed, _ := netip.ParseAddr(addr)
		number, err := strconv.ParseUint(port, 10, 16)
		if err != nil {
			return netip.AddrPort{}
		}
		return netip.AddrPortFrom(parsed, uint16(number))
	}
	t.Src = end(words[0], strings.TrimPrefix(words[2], "sport="))
	t.Dst = end(strings.TrimPrefix(words[1], "dst="), strings.TrimPrefix(words[3], "dport="))
	return t, t.Src.IsValid() && t.Dst.IsValid()
}

// countEntries returns the size of the table, or more than any if that is unknown.
func countEntries() int {
	count, err := strconv.Atoi(sysctl("nf_conntrack_count"))
	if err != nil {
		return math.MaxInt
	}
	return count
}
