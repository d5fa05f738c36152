package integration

import (
	"fmt"
	"testing"

	"nomad-bridge-cni/test/lab"
)

// Most tests end by comparing snapshots, and would pass if those were blind.
func TestSnapshotSeesEachKindOfChange(t *testing.T) {
	lab.Each(t, func(h *lab.Host) {
		for _, tc := range [][2]string{
			{"ip link add br0 up type bridge", "link br0  (+1)"},
			{"ip link add port0 master br0 type veth peer name port1", "link port0 br0 (+1)"},
			{"ip addr add 10.1.0.1/24 dev br0", "addr br0 10.1.0.1/24 (+1)"},
			{"ip addr add fd00:1::1/64 dev br0", "addr br0 fd00:1::1/64 (+1)"},
			{"ip route add 10.2.0.0/24 dev br0", "10.2.0.0/24 dev br0"},
			{"ip route add fd00:2::/64 dev br0", "fd00:2::/64 dev br0"},
			{"echo 1 >/proc/sys/net/ipv4/conf/br0/route_localnet", "sysctl net/ipv4/conf/br0/route_localnet 1 (+1)"},
			{"echo 2 >/proc/sys/net/ipv6/conf/br0/accept_ra", "sysctl net/ipv6/conf/br0/accept_ra 2 (+1)"},
			{"echo 1 >/proc/sys/net/ipv6/conf/all/forwarding", "sysctl net/ipv6/conf/default/forwarding 1 (+1)"},
			{"mkdir -p " + leases + "apps; touch " + leases + "apps/10.1.0.2", leases + "apps/10.1.0.2 (+1)"},
			{"mkdir -p " + lab.StateDir + "/pending; touch " + lab.StateDir + "/pending/web", "\npending/web (+1)"},
			{"iptables -t nat -A POSTROUTING -o br0 -j MASQUERADE", "-A POSTROUTING -o br0 -j MASQUERADE (+1)"},
			{"ip6tables -A FORWARD -o br0 -j DROP", "-A FORWARD -o br0 -j DROP (+1)"},
			{"nft add table inet mine", "table inet mine { (+1)"},
		} {
			before := h.Snapshot()
			h.Sh(tc[0])
			contains(h, fmt.Sprint(before.Diff(h.Snapshot())), tc[1])
		}
	})
}
