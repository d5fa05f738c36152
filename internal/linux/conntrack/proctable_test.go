package conntrack

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
)

func TestParseListing(t *testing.T) {
	const listing = `ipv4     2 udp      17 29 src=192.0.2.50 dst=192.0.2.10 sport=53 dport=8080 [UNREPLIED] src=10.1.0.2 dst=192.0.2.50 sport=80 dport=53 mark=0 zone=0 use=2
ipv6     10 tcp      6 431999 ESTABLISHED src=2001:0db8::1 dst=2001:0db8::2 sport=1 dport=8081 src=2001:0db8::2 dst=2001:0db8::1 sport=8081 dport=1 [ASSURED] mark=0 use=2
ipv4     2 icmp     1 29 src=192.0.2.50 dst=192.0.2.10 type=8 code=0 id=7 src=192.0.2.10 dst=192.0.2.50 type=0 code=0 id=7 mark=0 use=2
`
	scan := func(s Filter, text string) (found string, ok bool) {
		s.IPv4 = true
		l, ok := s.parseListing([]byte(text))
		for _, f := range l.flows {
			found += fmt.Sprint(len(l.entries), f.Original, f.Reply)
		}
		return found, ok
	}
	const flow = "3 {192.0.2.50:53 192.0.2.10:8080} {10.1.0.2:80 192.0.2.50:53}"
	from := func(source string) Filter {
		return Filter{Sources: []netip.Addr{netip.MustParseAddr(source)}}
	}
	to := func(port uint16) Filter { return Filter{Ports: map[uint16]bool{port: true}} }
	// Only the first direction of a UDP flow counts.
	for want, filters := range map[string][]Filter{
		flow: {{All: true}, to(8080), from("192.0.2.50")},
		"":   {to(8081), to(53), to(80), to(808), from("10.1.0.2"), from("2001:db8::1")},
	} {
		for _, filter := range filters {
			if got, ok := scan(filter, listing); got != want || !ok {
				t.Errorf("%v: got %q, %t, want %q", filter, got, ok, want)
			}
		}
	}
	for _, text := range []string{"ipv4 2 udp 17 in a new format\n", strings.Replace(listing, "zone=0", "zone=7", 1), strings.Replace(listing, "zone=0", "zone-reply=7", 1)} {
		if _, ok := scan(to(8080), text); ok {
			t.Errorf("only a dump can describe this: %s", text)
		}
	}
}
