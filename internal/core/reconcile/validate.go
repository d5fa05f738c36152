package reconcile

import (
	"context"
	"slices"

	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/desired"
)

// validate has every check of a change against other containers. It runs under the host lock, so two calls
// cannot both pass a check and then together break it.
func (t *transaction) validate(ctx context.Context, c Change) error {
	if err := t.validateNetworks(c); err != nil {
		return err
	}
	for _, feature := range t.Features {
		if err := feature.Validate(c); err != nil {
			return err
		}
	}
	for _, n := range t.accessSet() {
		if err := c.After.CheckAccess(n); err != nil {
			return err
		}
	}
	rec := RecordPut(t.edits)
	if rec == nil || rec.Phase == model.Removing {
		return nil
	}
	if err := c.After.CheckAddrs(rec); err != nil {
		return err
	}
	if err := c.After.CheckAccess(rec.Network); err != nil {
		return err
	}
	return t.validatePorts(ctx, c, rec)
}

// validateNetworks refuses a new or changed network whose addresses are someone else's.
func (t *transaction) validateNetworks(c Change) error {
	var self model.Key
	if rec := RecordPut(t.edits); rec != nil {
		self = rec.Key()
	}
	for _, n := range c.ChangedNetworks() {
		if err := c.After.CheckPools(n, self); err != nil {
			return err
		}
		for _, pool := range n.Pools {
			if err := t.validatePool(c.Before, n.Name, pool); err != nil {
				return err
			}
		}
	}
	return nil
}

// validatePool fails if a bridge of some other program, such as a stock network's or Docker's,
// already routes one of the pool's subnets. So does one of ours with containers that have no record.
func (t *transaction) validatePool(before desired.Snapshot, network string, pool model.Pool) error {
	if !pool.Routed {
		return nil
	}
	known := desired.Of(before, desired.Facts{}).Links.Bridges
	if owned := before.Notes.Owned; owned != nil {
		known = append(known, owned.Bridges...)
	}
	for _, r := range pool.Ranges {
		bridges, err := hostnet.BridgesWithin(r.Subnet)
		if err != nil {
			return err
		}
		for _, bridge := range bridges {
			if bridge.Name == pool.Link {
				continue
			}
			ours := hostnet.Ours(bridge) && slices.ContainsFunc(known, func(b model.Bridge) bool { return b.Name == bridge.Name })
			if !ours || t.observationOf(before).MayUse(r.Subnet) {
				return cnierr.Config.Errorf("subnet %s of network %s overlaps that of bridge %s, which has separate leases and would get "+
					"the containers' traffic; choose another subnet, or delete that bridge if it is unused", r.Subnet, network, bridge.Name)
			}
		}
	}
	return nil
}
