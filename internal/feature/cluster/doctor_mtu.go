package cluster

import (
	"context"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/feature/cluster/overlay"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/host/trace"
	"nomad-bridge-cni/internal/model"
)

// usualMTUs are those that networks and tunnels commonly have, the greatest first.
var usualMTUs = []int{8950, 8900, 4000, 1500, 1492, 1480, 1476, 1460, 1450, 1440, 1420, 1400, 1380, 1360, 1350, 1300, 1280, 1200, 1000, 576}

// findLinkMTU returns the greatest of usualMTUs with which the node's link would reach the peers that
// answer only small pings, or 0 if there is none. A few of those peers stand for all.
func findLinkMTU(ctx context.Context, m topology.Membership, trials []trial) int {
	const most = 8
	narrow := slices.DeleteFunc(slices.Clone(trials), func(t trial) bool { return t.Result == trace.Answered || !t.smallAnswered })
	narrow = narrow[:min(len(narrow), most)]
	if len(narrow) == 0 {
		return 0
	}
	mtus := slices.DeleteFunc(slices.Clone(usualMTUs), func(mtu int) bool { return mtu >= m.Self.MTU })
	var probes []trace.Probe
	for _, mtu := range mtus {
		lowered := m.Self
		lowered.MTU = mtu
		for _, t := range narrow {
			gateway := netip.AddrPortFrom(model.GatewayOf(t.Subnet), 0)
			probes = append(probes, trace.Probe{Kind: trace.FullPing, To: gateway, Limit: overlay.ContainerMTU(m.Cluster, lowered)})
		}
	}
	outcomes := trace.Send(ctx, probes)
	for i, mtu := range mtus {
		own := outcomes[i*len(narrow):][:len(narrow)]
		if !slices.ContainsFunc(own, func(o trace.Outcome) bool { return o.Result != trace.Answered }) {
			return mtu
		}
	}
	return 0
}
