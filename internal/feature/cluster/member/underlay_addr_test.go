package member

import (
	"fmt"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/rtnl"
)

func TestBestAddress(t *testing.T) {
	const static = unix.IFA_F_PERMANENT
	ip := netip.MustParseAddr
	addr := func(prefix string, flags uint8) rtnl.Addr {
		return rtnl.Addr{Prefix: netip.MustParsePrefix(prefix), Flags: flags}
	}
	for name, c := range map[string]struct {
		preference
		other, want rtnl.Addr
	}{
		"the lease is back": {
			preference{last: ip("192.0.2.99"), source: ip("192.0.2.1")}, addr("192.0.2.99/32", static), addr("192.0.2.1/24", 0)},
		"the floating address was promoted meanwhile": {
			preference{last: ip("192.0.2.99"), source: ip("192.0.2.99"), former: []netip.Addr{ip("192.0.2.1")}},
			addr("192.0.2.99/24", static), addr("192.0.2.1/24", unix.IFA_F_SECONDARY)},
		"a cloud's single address is the source": {
			preference{source: ip("203.0.113.1")}, addr("10.0.0.1/24", static), addr("203.0.113.1/32", static)},
		"a floating address becomes the source": {
			preference{last: ip("192.0.2.1"), source: ip("192.0.2.99")}, addr("192.0.2.99/32", static), addr("192.0.2.1/24", static)},
		"the newest IPv6 address floats": {
			preference{source: ip("2001:db8::99")}, addr("2001:db8::99/128", static), addr("2001:db8::1/64", static)},
		"a temporary address is the source": {
			preference{source: ip("2001:db8::7")}, addr("2001:db8::7/64", unix.IFA_F_TEMPORARY), addr("2001:db8::1/64", 0)},
		"the last one is tentative": {
			preference{last: ip("2001:db8::2")}, addr("2001:db8::2/64", unix.IFA_F_TENTATIVE), addr("2001:db8::1/64", 0)},
	} {
		for _, addrs := range [][]rtnl.Addr{{c.other, c.want}, {c.want, c.other}} {
			if got := c.best(addrs); got != c.want {
				t.Errorf("%s: got %v, want %v", name, got, c.want)
			}
		}
	}
}

func TestFormerAddresses(t *testing.T) {
	var p preference
	for _, step := range []struct {
		next string
		kept bool
		want string
	}{
		{"192.0.2.1", false, "[]"},
		{"192.0.2.2", true, "[]"},
		{"192.0.2.3", false, "[192.0.2.2]"},
		{"192.0.2.4", false, "[192.0.2.2 192.0.2.3]"},
		{"192.0.2.2", true, "[]"},
	} {
		next := netip.MustParseAddr(step.next)
		p = preference{last: next, former: p.formerAfter(next, step.kept)}
		if got := fmt.Sprint(p.former); got != step.want {
			t.Errorf("at %s: got %s, want %s", next, got, step.want)
		}
	}
}
