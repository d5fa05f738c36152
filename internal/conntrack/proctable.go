package conntrack

import (
	"bytes"
	"net/netip"
	"os"
	"slices"
	"strconv"
)

const (
	procTable = "/proc/net/nf_conntrack"
	// maxProcEntries is the number of entries beyond which the text is the slower way.
	maxProcEntries = 512
)

// vacant reports whether a small table certainly has no flow in scope. A netlink
// dump locks every hash bucket, which takes milliseconds however few are in use;
// the text listing locks none.
//
// The listing may skip an entry when another is deleted meanwhile. That deleted
// entry would be in the first reading and not in the second, so two equal readings
// that match the kernel's own count are whole.
func (s Scope) vacant() bool {
	count, err := strconv.Atoi(sysctl("nf_conntrack_count"))
	if err != nil || count == 0 || count > maxProcEntries {
		return err == nil && count == 0
	}
	var readings [2][][]byte
	for i := range readings {
		text, err := os.ReadFile(procTable) // not every kernel has it
		var relevant bool
		if readings[i], relevant = s.scanProcTable(text); err != nil || relevant {
			return false
		}
	}
	return slices.EqualFunc(readings[0], readings[1], bytes.Equal) && strconv.Itoa(len(readings[1])) == sysctl("nf_conntrack_count")
}

// scanProcTable returns what identifies each entry of the listing, unless one is in scope.
func (s Scope) scanProcTable(text []byte) (entries [][]byte, relevant bool) {
	for line := range bytes.Lines(text) {
		// The head has the protocol and a timer. The original direction comes next.
		head, tuples, _ := bytes.Cut(line, []byte(" src="))
		original, _, _ := bytes.Cut(tuples, []byte(" src="))
		entries = append(entries, original)
		if !bytes.Contains(head, []byte(" udp ")) {
			continue
		}
		_, rest, _ := bytes.Cut(original, []byte(" dport="))
		digits, _, _ := bytes.Cut(rest, []byte(" "))
		source, _, _ := bytes.Cut(original, []byte(" "))
		port, portErr := strconv.ParseUint(string(digits), 10, 16)
		if src, err := netip.ParseAddr(string(source)); err != nil || portErr != nil || s.covers(src, uint16(port)) {
			return nil, true
		}
	}
	return entries, false
}
