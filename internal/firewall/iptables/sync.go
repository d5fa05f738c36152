package iptables

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"nomad-bridge-cni/internal/firewall"
	"nomad-bridge-cni/internal/model"
)

// attempts bounds how often Apply looks again after losing a race.
const attempts = 5

// Syncer is the firewall.Syncer for both families. A family that no network
// relies on is tidied if its command works, and otherwise left alone.
type Syncer struct {
	// Thorough reads the admin chains even where that is costly.
	Thorough bool
}

// Diff implements firewall.Syncer.
func (s Syncer) Diff(ctx context.Context, want model.Rules) (firewall.Report, error) {
	_, report, err := s.compare(ctx, want)
	return report, err
}

// Apply implements firewall.Syncer.
func (s Syncer) Apply(ctx context.Context, want model.Rules) (report firewall.Report, err error) {
	// An exit status does not tell a lost race from a fault, and differs between
	// the variants. So after any failure, look again and do what is still due.
	for range attempts {
		rulesets, found, readErr := s.compare(ctx, want)
		report.Stock = nil // only the last look counts
		report.Merge(found)
		writeErr := inParallel(rulesets, func(r *ruleset) error { return r.write(ctx, r.script) })
		if err = errors.Join(readErr, writeErr); writeErr == nil || ctx.Err() != nil {
			break
		}
	}
	return report, err
}

// ruleset is one family's rules, and the script that would bring them in line.
type ruleset struct {
	command
	// have is nil unless the rules have been read.
	have   Listing
	script script
}

func inParallel(rulesets []*ruleset, do func(*ruleset) error) error {
	errs := make([]error, len(rulesets))
	var wg sync.WaitGroup
	for i, r := range rulesets {
		wg.Go(func() { errs[i] = do(r) })
	}
	wg.Wait()
	return errors.Join(errs...)
}

// compare reads both families. Despite an error, the scripts mend what was read.
func (s Syncer) compare(ctx context.Context, want model.Rules) (rulesets []*ruleset, report firewall.Report, err error) {
	for _, family := range model.Families {
		rulesets = append(rulesets, &ruleset{command: command{family: family}})
	}
	err = inParallel(rulesets, func(r *ruleset) error {
		err := r.load(ctx, want)
		if s.Thorough {
			r.readUnread(ctx, r.have)
		}
		return err
	})
	// A container that is found dead in one family is dead in both.
	for _, r := range rulesets {
		want.Removals = slices.Concat(want.Removals, overtaken(r.have, want))
	}
	for _, r := range rulesets {
		if r.have != nil {
			r.script = diff(r.have, want, r.family)
		}
		for i, drift := range r.script.Drift {
			r.script.Drift[i].What = r.name + " " + drift.What
		}
		report.Merge(r.script.Report)
	}
	return rulesets, report, err
}

// load reads the rules. A failure is an error only if want relies on them.
func (r *ruleset) load(ctx context.Context, want model.Rules) (err error) {
	if r.command, err = find(ctx, r.family); err == nil {
		r.have, err = r.read(ctx, want)
	}
	if !firewall.Uses(want, model.IPTables, r.family) {
		r.script.Unread = err != nil && !absent(r.family, err) && concerns(want, r.family)
		return context.Cause(ctx)
	}
	if fault := r.have.Fault(); fault != nil {
		return fmt.Errorf("%s: %w", r.name, fault)
	}
	return err
}

// concerns reports whether a network has accepts in a family, as it does on either
// backend, or a container that must lose its rules has an address there.
func concerns(want model.Rules, family model.Family) bool {
	return firewall.Uses(want, model.NFTables, family) || slices.ContainsFunc(want.Removals, func(r model.Removal) bool {
		return slices.ContainsFunc(r.Addrs, func(addr netip.Addr) bool { return model.FamilyOf(addr) == family })
	})
}

// diff returns what would turn have into want.
func diff(have Listing, want model.Rules, family model.Family) (s script) {
	s.Admin = readAdminChains(have, want, family)
	diffShared(&s, have, want, family)
	diffNetworks(&s, have, want, family)
	if !have.Illegible(dnatChain.Table) {
		diffPorts(&s, have, want, family)
	}
	return s
}
