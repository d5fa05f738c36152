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
			occupant, err := hostnet.OccupantOf(pool, r)
			if err != nil {
				return err
			}
			if occupant == nil {
				continue
			}
			// Stock plugins, or a ledger that is lost, may have set it up.
			if running, err := hostnet.HasGateway(pool, r); err != nil {
				return err
			} else if !running {
				return fmt.Errorf("network %s %w: %w", p.Network.Name, ErrCutsOff,
					config.Faultf("", "subnet %s contains %s", r.Subnet, occupant).Fixf("choose a subnet that `ip route` does not show"))
			}
		}
	}
	return nil
}

// isPrepared reports whether an earlier call has set the subnet up, which spares all
// but a network's first ADD the search. stored may be nil.
func isPrepared(stored *model.Network, pool model.Pool, r model.Range) bool {
	if stored == nil || !slices.ContainsFunc(stored.Pools, func(p model.Pool) bool {
		return p.Routed && p.Link == pool.Link && slices.ContainsFunc(p.Ranges, func(o model.Range) bool { return o.Subnet == r.Subnet })
	}) {
		return false
	}
	if pool.Link == "" {
		return true
	}
	link, _ := rtnl.Host.LinkNamed(pool.Link) // the search reports a failure
	return link != nil
}
