package iptables

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"nomad-bridge-cni/internal/firewall"
	"nomad-bridge-cni/internal/model"
)

// attempts bounds how often a Sync looks again after losing a race.
const attempts = 5

// Result is a Report with what else the listing showed.
type Result struct {
	firewall.Report
	// Unowned are containers that have stock rules but no Publication.
	Unowned []Stock
	// Lost are opaque publications whose rules the stock plugin must rewrite.
	Lost []model.PortSet
}

// Sync makes both families match want. A family that want does not rely on is
// tidied if its command works, and otherwise left alone.
func Sync(ctx context.Context, want model.Rules, mode firewall.Mode) (Result, error) {
	var results [2]Result
	var errs [2]error
	var wg sync.WaitGroup
	for i, family := range model.Families {
		wg.Go(func() { results[i], errs[i] = syncFamily(ctx, family, want, mode) })
	}
	wg.Wait()
	results[0].Merge(results[1].Report)
	results[0].Unowned = mergeStock(results[0].Unowned, results[1].Unowned)
	results[0].Lost = append(results[0].Lost, results[1].Lost...)
	return results[0], errors.Join(errs[:]...)
}

func syncFamily(ctx context.Context, family model.Family, want model.Rules, mode firewall.Mode) (Result, error) {
	required := usesIPTables(want, family)
	c, err := find(family)
	if err != nil && !required {
		return Result{}, nil
	}
	if err != nil {
		return Result{}, err
	}
	var result Result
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
			result.Unowned, result.Lost = diffPorts(s, have, want, family)
		}
		if required && have.Fault() != nil {
			fault = fmt.Errorf("%s: %w", c.name, have.Fault())
		}
		for _, change := range s.Changes {
			if change.What = c.name + " " + change.What; !slices.Contains(result.Changes, change) {
				result.Changes = append(result.Changes, change)
			}
		}
		result.Merge(firewall.Report{Rewired: s.Rewired, Flushed: s.Flushed})
		if mode == firewall.DryRun {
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

func usesIPTables(want model.Rules, family model.Family) bool {
	return slices.ContainsFunc(want.Chains, func(b model.SharedChains) bool {
		return b.Backend == model.IPTables && b.Family == family
	})
}
