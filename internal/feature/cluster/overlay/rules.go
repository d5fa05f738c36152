package overlay

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// nodeTable returns the routing table that leads through a mesh's tunnel to the peers' own addresses.
func nodeTable(m topology.Mesh) uint32 { return rtnl.Protocol<<24 | m.VNI }

// rule sends a subnet's packets that have topology.NodeRouteMark to a table.
type rule struct {
	from  netip.Prefix
	table uint32
}

func (r rule) request() *netlink.Rule {
	const beforeMain = 32000
	request := netlink.NewRule()
	request.Priority, request.Protocol, request.Src, request.Table = beforeMain, rtnl.Protocol, model.IPNet(r.from), int(r.table)
	request.Mark, request.Mask = topology.NodeRouteMark, new(topology.NodeRouteMark)
	return request
}

func (r *run) rules(meshes []topology.Mesh) {
	var want, have []rule
	for _, m := range meshes {
		for _, subnet := range m.Self.Subnets {
			if m.TunnelsToNodes() {
				want = append(want, rule{subnet, nodeTable(m)})
			}
		}
	}
	all, err := netlink.RuleList(unix.AF_UNSPEC)
	absent := len(want) == 0 && (errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EAFNOSUPPORT))
	if absent || r.fail("list routing rules", err) {
		return
	}
	for _, found := range all {
		if found.Protocol != rtnl.Protocol || found.Src == nil {
			continue
		}
		if from, ok := netipx.FromStdIPNet(found.Src); ok {
			have = append(have, rule{from, uint32(found.Table)})
		}
	}
	describe := func(state string) func(rule) string {
		return func(r rule) string {
			return fmt.Sprintf("the routing rule from %s to other nodes is %s", r.from, state)
		}
	}
	missing, stale := differ(want, have, func(r rule) rule { return r })
	changeAll(r, missing, describe("missing"), func(r rule) error { return netlink.RuleAdd(r.request()) })
	changeAll(r, stale, describe("stale"), func(r rule) error { return netlink.RuleDel(r.request()) })
}
