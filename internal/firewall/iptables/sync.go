package iptables

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"nomad-bridge-cni/internal/firewall"
	"nomad-bridge-cni/internal/model"
)

// attempts bounds how often a Sync looks again after losing a race.
const attempts = 5

// Syncer is the firewall.Syncer for both families. A family that no network
// relies on is tidied if its command works, and otherwise left alone.
type Syncer struct{}

// Diff implements firewall.Syncer.
func (Syncer) Diff(ctx context.Context, want model.Rules) (firewall.Report, error) {
	return syncFamilies(ctx, want, false)
}

// Apply implements firewall.Syncer.
func (Syncer) Apply(ctx context.Context, want model.Rules) (firewall.Report, error) {
	return syncFamilies(ctx, want, true)
}

func syncFamilies(ctx context.Context, want model.Rules, apply bool) (firewall.Report, error) {
	var reports [2]firewall.Report
	var errs [2]error
	var wg sync.WaitGroup
	for i, family := range model.Families {
		wg.Go(func() { reports[i], errs[i] = syncFamily(ctx, family, want, apply) })
	}
	wg.Wait()
	reports[0].Merge(reports[1])
	return reports[0], errors.Join(errs[:]...)
}

func syncFamily(ctx context.Context, family model.Family, want model.Rules, apply bool) (firewall.Report, error) {
	required := firewall.Uses(want, model.IPTables, family)
	c, err := find(family)
	if err != nil && !required {
		return firewall.Report{}, nil
	}
	if err != nil {
		return firewall.Report{}, err
	}
	var result firewall.Report
	var fault error
	// An exit status does not tell a lost race from a fault, and differs between
	// the variants. So after any failure, look again and do what is still due.
	for range attempts {
		have, listErr := c.list(ctx)
		if listErr != nil && !required && ctx.Err() == nil {
			return result, nil
		}
		if listErr != nil {
			return result, listErr
		}
		s := &script{}
		shared := diffShared(s, have, want, family)
		diffNetworks(s, have, want, family)
		if !have.Illegible(dnatChain.Table) {
			diffPorts(s, have, want, family)
		}
		if required && have.Fault() != nil {
			fault = fmt.Errorf("%s: %w", c.name, have.Fault())
		}
		for i := range s.Drift {
			s.Drift[i].What = c.name + " " + s.Drift[i].What
		}
		result.Merge(s.Report)
		if !apply {
			return result, fault
		}
		if err = c.ensure(ctx, shared); err == nil && len(s.tables) > 0 {
			err = c.restore(ctx, s.String())
		}
		if err == nil || ctx.Err() != nil {
			break
		}
	}
	return result, errors.Join(fault, err)
}
