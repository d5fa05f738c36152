package topology

import (
	"fmt"
	"net/netip"
	"testing"
)

func TestSlots(t *testing.T) {
	prefix := netip.MustParsePrefix
	c := Cluster{Ranges: []Range{{prefix("10.64.0.0/12"), 26}, {prefix("fd00:1::/32"), 72}}}
	for slot, want := range map[int]string{
		0:     "[10.64.0.0/26 fd00:1::/72]",
		5:     "[10.64.1.64/26 fd00:1:0:0:500::/72]",
		16383: "[10.79.255.192/26 fd00:1:0:3f:ff00::/72]",
	} {
		subnets := c.SubnetsAt(slot)
		found, ok := c.SlotOf(subnets[0])
		if fmt.Sprint(subnets) != want || !ok || found != slot || !c.Fits(subnets) {
			t.Errorf("slot %d has %v, want %s; that is slot %d, %t", slot, subnets, want, found, ok)
		}
	}
	if c.Fits([]netip.Prefix{c.SubnetsAt(1)[0], c.SubnetsAt(2)[1]}) {
		t.Error("the subnets of two slots fit")
	}
	wide := Cluster{Ranges: c.Ranges[1:]}
	for _, subnet := range []string{"fd00:1:0:1000::/72", "fd00:1:8000::/72", "fd00:2::/72", "fd00:1::/64"} {
		if slot, ok := wide.SlotOf(prefix(subnet)); ok {
			t.Errorf("%s has slot %d", subnet, slot)
		}
	}
	// Released nodes have their variables in the shards that these numbers give.
	for subnet, want := range map[string]uint32{"10.64.7.0/24": 0x0a4007, "10.64.1.64/26": 0x290005, "fd00:1:2:3::/64": 0x20003} {
		if got := SubnetNumber(prefix(subnet)); got != want {
			t.Errorf("%s has the number %#x, want %#x", subnet, got, want)
		}
	}
}
