package conntrack

import (
	"bytes"
	"net/netip"
	"slices"
	"testing"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

func TestCollect(t *testing.T) {
	at := netip.MustParseAddrPort
	header := []byte{unix.AF_INET, 0, 0, 0}
	zone := nl.NewRtAttr(nl.CTA_ZONE, nl.BEUint16Attr(7)).Serialize()
	for _, want := range []Connection{
		{Original: Tuple{at("192.0.2.50:999"), at("192.0.2.10:5353")}, Reply: Tuple{at("10.0.0.2:53"), at("192.0.2.50:999")}},
		{Original: Tuple{at("[2001:db8::5]:999"), at("[2001:db8::1]:5353")}, Reply: Tuple{at("[fd00::2]:53"), at("[2001:db8::5]:999")}},
	} {
		original, reply := tupleAttr(nl.CTA_TUPLE_ORIG, unix.IPPROTO_UDP, want.Original), tupleAttr(nl.CTA_TUPLE_REPLY, unix.IPPROTO_UDP, want.Reply)
		message := slices.Concat(header, original, reply, zone)
		got := collect(nil, message, Filter{Ports: map[uint16]bool{5353: true}}.selects)
		if len(got) != 1 || got[0].Original != want.Original || got[0].Reply != want.Reply || !bytes.Equal(got[0].key, slices.Concat(header, original, zone)) {
			t.Errorf("got %+v, want %+v", got, want)
		}
		if got := collect(nil, message, Filter{Ports: map[uint16]bool{53: true}}.selects); got != nil {
			t.Errorf("another port's flow was collected: %+v", got)
		}

		// Deleting a flow without its original tuple would flush the whole table.
		refused := [][]byte{slices.Concat(header, reply), slices.Concat(header, tupleAttr(nl.CTA_TUPLE_ORIG, unix.IPPROTO_TCP, want.Original))}
		for length := range len(header) + len(original) {
			refused = append(refused, message[:length])
		}
		for _, message := range refused {
			if got := collect(nil, message, Filter{All: true}.selects); got != nil {
				t.Errorf("%x gave %+v", message, got)
			}
		}
	}
}
