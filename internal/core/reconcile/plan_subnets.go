package reconcile

import (
	"errors"
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/plan"
)

// ErrCutsOff is in the fault of a plan whose subnet would cut the host off.
var ErrCutsOff = errors.New("would cut the host off")

// checkSubnets fails if the plan would make the host the gateway of a new subnet that
// holds one of its own addresses or routers. This reads the host's routes, so it is
// done here and not under the host lock.
func checkSubnets(p *plan.Plan) error {
	for _, pool := range p.Network.Pools {
		for _, r := range pool.Ranges {
			if !pool.Routed || isPrepared(p.Stored, pool, r) {
				continue
			}
			if err := checkSubnet(p.Network.Name, pool, r); err != nil {
				return err
			}
		}
	}
	return nil
}

func checkSubnet(network string, pool model.Pool, r model.Range) error {
	occupant, err := hostnet.OccupantOf(pool, r)
	if err != nil || occupant == nil {
		return err
	}
	// Stock plugins may have set the subnet up, or we may have before the ledger was lost.
	inUse, err := hostnet.HasGateway(pool, r)
	if err != nil || inUse {
		return err
	}
	fault := config.Faultf("", "subnet %s contains %s", r.Subnet, occupant).Fixf("choose a subnet that `ip route` does not show")
	return fmt.Errorf("network %s %w: %w", network, ErrCutsOff, fault)
}

// isPrepared reports whether an earlier call has set the subnet up, which spares all
// but a network's first ADD the search. stored may be nil.
func isPrepared(stored *model.Network, pool model.Pool, r model.Range) bool {
	hasSubnet := func(other model.Pool) bool {
		sameSubnet := func(o model.Range) bool { return o.Subnet == r.Subnet }
		return other.Routed && other.Link == pool.Link && slices.ContainsFunc(other.Ranges, sameSubnet)
	}
	if stored == nil || !slices.ContainsFunc(stored.Pools, hasSubnet) {
		return false
	}
	if pool.Link == "" {
		return true
	}
	link, _ := rtnl.Host.LinkNamed(pool.Link) // if this fails, so does the search, which reports it
	return link != nil
}
