package nlsock

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

func TestAttrs(t *testing.T) {
	const name, outer, number, addr, absent = 1, 2, 3, 4, 5
	want := netip.MustParseAddr("192.0.2.1")
	nested := nl.NewRtAttr(outer|unix.NLA_F_NESTED, nil)
	nested.AddRtAttr(number, nl.Uint32Attr(0xffffffff))
	padded := nl.NewRtAttr(name, nl.ZeroTerminated("eth0"))
	message := slices.Concat([]byte("head"), padded.Serialize(), nested.Serialize(), nl.NewRtAttr(addr, want.AsSlice()).Serialize())

	attrs := AttrsOf(message, 4)
	if got := attrs.Text(name); got != "eth0" {
		t.Errorf("text: got %q", got)
	}
	if got := attrs.Nested(outer).Int(number, 7); got != -1 {
		t.Errorf("nested number: got %d, want -1", got)
	}
	if got := attrs.Int(absent, 7); got != 7 {
		t.Errorf("absent number: got %d, want the fallback", got)
	}
	if got := attrs.Addr(addr); got != want {
		t.Errorf("address: got %s", got)
	}
	for size := range message {
		if got := AttrsOf(message[:size], 4).Get(addr); got != nil {
			t.Errorf("the first %d bytes gave the last attribute: %x", size, got)
		}
	}
}
