package model_test

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"nomad-bridge-cni/internal/model"
)

func route(dst string, link, metric int) model.TableRoute {
	return model.TableRoute{Dst: netip.MustParsePrefix(dst), Link: link, Metric: metric}
}

func TestDefaultRoutes(t *testing.T) {
	for name, c := range map[string]struct {
		table  model.RouteTable
		family model.Family
		// replies is the link that is sure to carry replies, or 0.
		best, replies int
	}{
		"no routes":               {nil, model.IPv4, 0, 0},
		"no default":              {model.RouteTable{route("10.0.0.0/8", 2, 0), route("0.0.0.0/1", 2, 0)}, model.IPv4, 0, 0},
		"one":                     {model.RouteTable{route("10.0.0.0/8", 3, 0), route("0.0.0.0/0", 2, 0)}, model.IPv4, 2, 2},
		"only the other family":   {model.RouteTable{route("0.0.0.0/0", 2, 0)}, model.IPv6, 0, 0},
		"one of each family":      {model.RouteTable{route("0.0.0.0/0", 2, 0), route("::/0", 3, 0)}, model.IPv6, 3, 3},
		"the lower metric":        {model.RouteTable{route("0.0.0.0/0", 3, 10), route("0.0.0.0/0", 2, 20)}, model.IPv4, 3, 3},
		"a tie between two links": {model.RouteTable{route("::/0", 2, 1024), route("::/0", 3, 1024)}, model.IPv6, 2, 0},
		"a tie on one link":       {model.RouteTable{route("::/0", 2, 1024), route("::/0", 2, 1024)}, model.IPv6, 2, 2},
	} {
		before := slices.Clone(c.table)
		if got := c.table.Default(c.family); got != c.best {
			t.Errorf("%s: the default is on link %d, want %d", name, got, c.best)
		}
		for _, link := range []int{2, 3} {
			if got := c.table.RepliesThrough(link, c.family); got != (link == c.replies) {
				t.Errorf("%s: replies through link %d: %t", name, link, got)
			}
		}
		if !slices.Equal(c.table, before) {
			t.Errorf("%s: the table changed to %v", name, c.table)
		}
	}
}

func TestElsewhereListsOtherLinksSubnets(t *testing.T) {
	table := model.RouteTable{
		route("0.0.0.0/0", 3, 0), route("10.1.0.0/24", 2, 0), route("10.1.0.0/24", 3, 0), route("192.0.2.0/24", 3, 0),
		route("10.2.0.0/24", 3, 0), route("10.2.0.0/24", 4, 0), route("10.3.0.1/32", 3, 0), route("169.254.0.0/16", 3, 0),
		route("10.9.0.0/16", 2, 0), route("fd00:2::/64", 3, 256), route("fe80::/64", 3, 256), route("::/0", 3, 1024),
	}
	for _, c := range []struct {
		link      int
		own, want string
	}{
		{2, "10.1.0.5/24", "[10.2.0.0/24 192.0.2.0/24]"},
		{3, "10.2.0.5/24", "[10.1.0.0/24 10.9.0.0/16]"},
		{2, "fd00:1::5/64", "[fd00:2::/64]"},
		{3, "fd00:2::5/64", "[]"},
	} {
		if got := fmt.Sprint(table.SubnetsOnOtherLinks(c.link, netip.MustParsePrefix(c.own))); got != c.want {
			t.Errorf("%s on link %d: got %s, want %s", c.own, c.link, got, c.want)
		}
	}
}
