package desired_test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
	"nomad-bridge-cni/pkg/chain"
)

func TestZoning(t *testing.T) {
	network := func(edits ...func(*model.Network)) model.Network {
		n := model.Network{
			Name: "apps", Links: model.Links{Bridges: []model.Bridge{{Name: "br0", MAC: "ours"}}},
			Subnets: []model.Subnet{{Prefix: netip.MustParsePrefix("10.1.0.0/24"), Link: "br0", Routed: true, Outbound: true, OpenByDefault: true}},
		}
		for _, edit := range edits {
			edit(&n)
		}
		return n
	}
	trusted := func(n *model.Network) { n.Firewalld.Zone = "trusted" }
	open := func(n *model.Network) { n.Access.Ingress = model.IngressOpen }
	configured := func(n *model.Network) { n.Firewalld.Open = true }
	stock := func(n *model.Network) { n.Subnets[0].Outbound = false }
	theirs := func(n *model.Network) { n.Links.Bridges[0].MAC = "theirs" }
	leasing := func(dir, first string) func(*model.Network) {
		addr := netip.MustParseAddr
		return func(n *model.Network) {
			n.Pools = []model.Pool{{Dir: dir, Ranges: model.Ranges{{First: addr(first), Last: addr("10.1.0.254"), Gateway: addr("10.1.0.1")}}}}
		}
	}
	container := func(host int, n model.Network, firewallEntry string) *model.Attachment {
		rec := &model.Attachment{
			ContainerID: fmt.Sprint(host), Phase: model.Attached, Network: n,
			Interfaces: []model.Interface{{Addrs: []netip.Prefix{netip.MustParsePrefix(fmt.Sprintf("10.1.0.%d/24", host))}}},
		}
		if firewallEntry != "" {
			rec.Steps = []chain.Step{{Type: "firewall", Config: []byte(firewallEntry)}}
		}
		return rec
	}
	for name, c := range map[string]struct {
		stored  model.Network
		running []*model.Attachment
		want    string
	}{
		"no zone":                {network(), nil, ""},
		"idle":                   {network(trusted), nil, "trusted link 10.1.0.0/24"},
		"the operator's bridge":  {network(trusted, theirs, leasing("/leases", "10.1.0.2")), nil, "trusted subnet 10.1.0.0/24"},
		"a part of a subnet":     {network(), []*model.Attachment{container(3, network(trusted, theirs, leasing("/leases", "10.1.0.3")), "")}, "trusted address 10.1.0.3/32"},
		"a cluster's subnet":     {network(trusted, theirs, leasing("", "10.1.0.2")), nil, ""},
		"a LAN":                  {network(), []*model.Attachment{container(2, network(trusted, func(n *model.Network) { n.Subnets = nil }), "")}, "trusted address 10.1.0.2/32"},
		"an edit, not yet used":  {network(trusted), []*model.Attachment{container(2, network(), "")}, ""},
		"an edit in use":         {network(), []*model.Attachment{container(2, network(trusted), ""), container(3, network(), "")}, "trusted address 10.1.0.2/32"},
		"open":                   {network(open, configured), nil, "open 10.1.0.0/24"},
		"open, not yet in force": {network(configured), nil, ""},

		"released":                   {network(), []*model.Attachment{container(2, network(), `{}`)}, "trusted link 10.1.0.0/24"},
		"released, with a zone":      {network(), []*model.Attachment{container(2, network(), `{"firewalldZone": "dmz"}`)}, "dmz link 10.1.0.0/24"},
		"released, on iptables":      {network(), []*model.Attachment{container(2, network(), `{"backend": "iptables"}`)}, ""},
		"released, open by default":  {network(open), nil, ""},
		"released, open by a choice": {network(open, stock), nil, "open 10.1.0.0/24"},
	} {
		z := desired.Zoning(desired.Snapshot{Networks: []model.Network{c.stored}, Attachments: c.running}, func(b model.Bridge) bool { return b.MAC == "ours" })
		var got []string
		for _, m := range z.Members {
			got = append(got, fmt.Sprint(m.Zone, " ", m.By, " ", m.Prefix))
		}
		for _, subnet := range z.Open {
			got = append(got, "open "+subnet.String())
		}
		if text := strings.Join(got, ", "); text != c.want {
			t.Errorf("%s: got %q, want %q", name, text, c.want)
		}
	}
}
