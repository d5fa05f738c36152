package remote

import (
	"net/netip"
	"reflect"
	"slices"
	"testing"

	"nomad-bridge-cni/internal/feature/services/catalog"
	"nomad-bridge-cni/internal/feature/services/listing"
)

func TestSharesAddUpToTheList(t *testing.T) {
	// servicesOn returns what a node has in force. Only an instance's own node knows the reason in full.
	servicesOn := func(node string) []catalog.Service {
		failing := catalog.Instance{At: netip.MustParseAddrPort("10.0.0.2:80"), Node: "b", State: catalog.NotReady}
		if node == "b" {
			failing.Reason = "a check fails"
		}
		return []catalog.Service{
			{Name: catalog.Name{Namespace: "prod", Service: "api"}, Addrs: []netip.Addr{netip.MustParseAddr("172.26.128.1")}, Instances: []catalog.Instance{
				{At: netip.MustParseAddrPort("10.0.0.1:80"), Node: "a", State: catalog.Ready},
				failing,
				{At: netip.MustParseAddrPort("10.0.0.3:80"), Node: "bare", State: catalog.Unwatched},
			}},
			{Name: catalog.Name{Namespace: "prod", Service: "gone"}, Addrs: []netip.Addr{netip.MustParseAddr("172.26.128.2")}},
		}
	}
	want := listing.Of(servicesOn("b"))
	for _, order := range [][]string{{"a", "b", "idle"}, {"idle", "b", "a"}} {
		var m merger
		for _, node := range order {
			share := ShareOf(servicesOn(node), node)
			if slices.ContainsFunc(share.Services[0].Instances, func(i listing.Instance) bool { return i.Node != node && i.Node != "bare" }) {
				t.Errorf("%s tells of another agent's instance", node)
			}
			m.add(node, share)
		}
		if got := m.list(); !reflect.DeepEqual(got, want) {
			t.Errorf("in the order %v:\ngot  %+v\nwant %+v", order, got, want)
		}
	}
}
