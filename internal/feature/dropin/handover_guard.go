package dropin

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// checkNomadAdmits fails if only our rules let traffic in to Nomad's bridge, so that a hand-over
// would cut its containers off. That is so from a firewall flush until Nomad next writes its own
// rule, in a chain that is not ours to change.
func checkNomadAdmits(ctx context.Context, contents reconcile.Contents) (err error) {
	for _, subnet := range nomadSubnets(contents) {
		family := model.FamilyOf(subnet.Prefix.Addr())
		have, _, listErr := iptables.List(ctx, family)
		err = errors.Join(err, listErr)
		if lacksNomadsRule(have, subnet.Link) && mayDrop(have) {
			restore := fmt.Sprintf("%s -A %s -o %s -d %s -j ACCEPT",
				iptables.Program(family), config.NomadAdminChain, subnet.Link, subnet.Prefix)
			err = errors.Join(err, fmt.Errorf("without our rules nothing would let traffic in to bridge %s, "+
				"because Nomad's own rule is gone; first run `%s`", subnet.Link, restore))
		}
	}
	return err
}

// nomadSubnets returns the subnets of the drop-in's running containers that are behind Nomad's admin chain.
func nomadSubnets(contents reconcile.Contents) (subnets []model.Subnet) {
	isNomads := func(c model.SharedChains) bool { return c.AdminChain == config.NomadAdminChain }
	for _, rec := range contents.In(model.Attached) {
		if !madeByDropIn(rec) || !slices.ContainsFunc(rec.Network.Chains, isNomads) {
			continue
		}
		for _, subnet := range rec.Network.Subnets {
			if !slices.ContainsFunc(subnets, subnet.Same) {
				subnets = append(subnets, subnet)
			}
		}
	}
	return subnets
}

// lacksNomadsRule reports whether Nomad's admin chain exists, and accepts nothing for a bridge.
func lacksNomadsRule(have iptables.Listing, bridge string) bool {
	admin, exists := have[iptables.Chain{Table: "filter", Name: config.NomadAdminChain}]
	accepts := func(rule string) bool {
		args := iptables.Split(rule)
		return args.Value("-o") == bridge && args.Value("-j") == "ACCEPT"
	}
	return exists && !slices.ContainsFunc(admin.Rules, accepts)
}

// mayDrop reports whether the filter table may stop a forwarded packet.
func mayDrop(have iptables.Listing) bool {
	harmless := []string{"ACCEPT", "CNI-FORWARD", "NOMAD-CNI-FORWARD"}
	forward := have[iptables.Chain{Table: "filter", Name: "FORWARD"}]
	return forward.Policy == "DROP" || slices.ContainsFunc(forward.Rules, func(rule string) bool {
		return !slices.Contains(harmless, iptables.Split(rule).Value("-j"))
	})
}
