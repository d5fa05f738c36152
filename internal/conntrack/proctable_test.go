package conntrack

import (
	"net/netip"
	"testing"
)

func TestScanProcTable(t *testing.T) {
	const listing = `ipv4     2 udp      17 29 src=192.0.2.50 dst=192.0.2.10 sport=53 dport=8080 [UNREPLIED] src=10.1.0.2 dst=192.0.2.50 sport=80 dport=53 mark=0 zone=0 use=2
ipv6     10 tcp      6 431999 ESTABLISHED src=2001:0db8::1 dst=2001:0db8::2 sport=1 dport=8081 src=2001:0db8::2 dst=2001:0db8::1 sport=8081 dport=1 [ASSURED] mark=0 use=2
ipv4     2 icmp     1 29 src=192.0.2.50 dst=192.0.2.10 type=8 code=0 id=7 src=192.0.2.10 dst=192.0.2.50 type=0 code=0 id=7 mark=0 use=2
`
	// Only the first direction's destination port of a UDP flow counts.
	for port, want := range map[uint16]bool{8080: true, 8081: false, 53: false, 80: false, 808: false} {
		entries, relevant := Scope{Ports: map[uint16]bool{port: true}}.scanProcTable([]byte(listing))
		if relevant != want || (!want && len(entries) != 3) {
			t.Errorf("port %d: relevant %v with %d entries, want %v", port, relevant, len(entries), want)
		}
	}
	for source, want := range map[string]bool{"192.0.2.50": true, "10.1.0.2": false, "2001:db8::1": false} {
		scope := Scope{Ports: map[uint16]bool{}, Sources: []netip.Addr{netip.MustParseAddr(source)}}
		if _, relevant := scope.scanProcTable([]byte(listing)); relevant != want {
			t.Errorf("source %s: relevant %v, want %v", source, relevant, want)
		}
	}
	if _, relevant := (Scope{}).scanProcTable([]byte(listing)); !relevant {
		t.Error("a scope of all UDP flows passed over one")
	}
	if _, relevant := (Scope{Ports: map[uint16]bool{1: true}}).scanProcTable([]byte("ipv4 2 udp 17 in a new format\n")); !relevant {
		t.Error("a line that cannot be read must count as relevant")
	}
}
