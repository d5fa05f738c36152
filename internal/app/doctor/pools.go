package doctor

import (
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/core/survey"
)

// checkPools finds ranges that are full, or nearly so.
func checkPools(x *survey.Survey) {
	const nearlyFull = 0.9
	pools, err := survey.CountLeases(x.Descriptions())
	x.Failed("count leases", err)
	for _, pool := range pools {
		leased := float64(pool.Leased)
		if leased < nearlyFull*pool.Size {
			continue
		}
		hasLeftovers := slices.ContainsFunc(x.Leftovers, func(l heal.Leftover) bool {
			return l.Network == pool.Network && slices.ContainsFunc(l.Addrs, pool.Subnet.Contains)
		})
		fix := "widen the range in " + subnetSetting(x, pool.Network)
		if hasLeftovers {
			fix = x.CommandOnFiles("gc")
		}
		x.Report(survey.Finding{
			Severity: survey.ErrorIf(leased >= pool.Size),
			Code:     survey.PoolFull,
			Network:  pool.Network,
			Cause:    fmt.Sprintf("%d of the %.0f addresses in %s are leased", pool.Leased, pool.Size, pool.Subnet),
			Fix:      fix,
		})
	}
}

// subnetSetting says where a network's addresses are chosen.
func subnetSetting(x *survey.Survey, network string) string {
	if x.IsBuiltIn(network) {
		return "bridge_network_subnet of Nomad's client block"
	}
	return "the conflist"
}
