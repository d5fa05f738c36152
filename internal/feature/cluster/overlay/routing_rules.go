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

// nodeRouteMark is the bit of the packet mark that sends a container's packet for a peer's own
// address through the tunnel. The network's nftables table sets it.
const nodeRouteMark uint32 = 1 << 12

// nodeTable returns the routing table that leads through a network's tunnel to the peers' own
// addresses. Every network has a VNI, whatever its tunnel, and that keeps their tables apart.
func nodeTable(c topology.Cluster) uint32 { return rtnl.Protocol<<24 | c.VNI }

// routingRule sends a subnet's packets that have nodeRouteMark to a routing table.
type routingRule struct {
	from  netip.Prefix
	table uint32
}

func (rule routingRule) request() *netlink.Rule {
	const beforeMain = 32000
	request := netlink.NewRule()
	request.Priority = beforeMain
	request.Protocol = rtnl.Protocol
	request.Src = model.IPNet(rule.from)
	request.Mark = nodeRouteMark
	request.Mask = new(nodeRouteMark)
	request.Table = int(rule.table)
	return request
}

func syncRoutingRules(r *run, meshes []topology.Mesh) {
	want := wantedRoutingRules(meshes)
	have, err := readRoutingRules()
	unsupported := errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EAFNOSUPPORT)
	if unsupported && len(want) == 0 {
		return
	}
	if err != nil {
		r.fail("list routing rules", err)
		return
	}
	name := func(rule routingRule) string {
		return fmt.Sprintf("the routing rule from %s to other nodes", rule.from)
	}
	missing, stale := differ(want, have, func(rule routingRule) routingRule { return rule })
	changeAll(r, missing, name, "missing", func(rule routingRule) error { return netlink.RuleAdd(rule.request()) })
	changeAll(r, stale, name, "stale", func(rule routingRule) error { return netlink.RuleDel(rule.request()) })
}

func wantedRoutingRules(meshes []topology.Mesh) (want []routingRule) {
	for _, m := range meshes {
		if !tunnelsToNodes(m.Cluster) {
			continue
		}
		for _, subnet := range m.Self.Subnets {
			want = append(want, routingRule{from: subnet, table: nodeTable(m.Cluster)})
		}
	}
	return want
}

// readRoutingRules returns the host's rules that are ours.
func readRoutingRules() (have []routingRule, err error) {
	all, err := netlink.RuleList(unix.AF_UNSPEC)
	if err != nil {
		return nil, err
	}
	for _, found := range all {
		if found.Protocol != rtnl.Protocol || found.Src == nil {
			continue
		}
		if from, ok := netipx.FromStdIPNet(found.Src); ok {
			have = append(have, routingRule{from: from, table: uint32(found.Table)})
		}
	}
	return have, nil
}
