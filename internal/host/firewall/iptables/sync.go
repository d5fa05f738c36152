package iptables

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
)

// attempts bounds how often Apply looks again after losing a race.
const attempts = 5

// Backend is the firewall.Backend for both families. A family that no network
// relies on is tidied if its command works, and otherwise left alone.
type Backend struct {
	// Thorough reads the admin chains even where that is costly.
	Thorough bool
	// Admin is what is known of the admin chains so far.
	Admin []model.AdminChain
}

// Diff implements firewall.Backend.
func (s Backend) Diff(ctx context.Context, want firewall.Target) (firewall.Findings, error) {
	_, report, err := s.compare(ctx, want)
	return report, err
}

// Apply implements firewall.Backend.
func (s Backend) Apply(ctx context.Context, want firewall.Target) (report firewall.Findings, err error) {
	// An exit status does not tell a lost race from a fault, and differs between
	// the variants. So after any failure, look again and do what is still due.
	report.Admin = s.Admin
	for range attempts {
		latest := Backend{Thorough: s.Thorough, Admin: report.Admin}
		rulesets, found, readErr := latest.compare(ctx, want)
		// For these two, only the last reading counts.
		report.Stock = nil
		report.Fault = nil
		report.Merge(found)
		report.Admin = found.Admin
		writeErr := inParallel(rulesets, func(r *ruleset) error { return r.commit(ctx) })
		err = errors.Join(readErr, writeErr)
		if writeErr == nil || ctx.Err() != nil {
			break
		}
	}
	return report, err
}

// ruleset is one family's rules, and the script that would bring them in line.
type ruleset struct {
	command
	// have is nil unless the rules have been read.
	have Listing
	// hidden is nil unless have lacks the nat table because iptables cannot read it.
	hidden hiddenChains
	script script
	// former is nil unless the other variant has rules of ours too.
	former *ruleset
}

// commit carries out the script. The former variant loses its rules only once this one has them.
func (r *ruleset) commit(ctx context.Context) error {
	if err := r.write(ctx, r.script); err != nil || r.former == nil {
		return err
	}
	return r.former.commit(ctx)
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
func (s Backend) compare(ctx context.Context, want firewall.Target) (rulesets []*ruleset, report firewall.Findings, err error) {
	for _, family := range model.Families {
		rulesets = append(rulesets, &ruleset{command: command{family: family}})
	}
	err = inParallel(rulesets, func(r *ruleset) error {
		err := r.load(ctx, want, s.Admin)
		if s.Thorough || r.have[nomadAdminChain].Unread {
			r.readUnread(ctx, r.have)
		}
		if r.have != nil && r.have.Fault() == nil {
			r.former = r.formerRuleset(ctx, want)
		}
		return err
	})
	// A container that is found dead in one family is dead in both.
	for _, r := range rulesets {
		want.Removals = slices.Concat(want.Removals, overtaken(r.have, want))
		if r.former != nil {
			want.Removals = slices.Concat(want.Removals, overtaken(r.former.have, want))
		}
	}
	for _, r := range rulesets {
		report.Admin = append(report.Admin, updateAdminChains(s.Admin, r.have, want, r.family)...)
		report.Merge(r.diff(want))
		if r.former != nil {
			report.Merge(r.former.diff(leftBehind(want)))
		}
	}
	return rulesets, report, err
}

// load reads the rules. A failure is an error only if want relies on them.
func (r *ruleset) load(ctx context.Context, want firewall.Target, admin []model.AdminChain) (err error) {
	relied := want.Uses(model.IPTables, r.family)
	r.command, err = find(ctx, r.family)
	if err == nil {
		r.have, err = r.read(ctx, want, admin)
	}
	// Asking the kernel about extensions takes a process. All of our rules use some, so
	// there is no need if any is there.
	mustWrite := relied || concerns(want, r.family)
	mustAsk := err == nil && mustWrite && !r.have.holdsOurRules()
	if mustAsk && r.lacksExtensions(ctx) {
		r.have = nil
		err = fmt.Errorf("%s: %w", r.name, errNoExtensions)
	}
	if r.have.Illegible(dnatChain.Table) {
		r.hidden, err = r.readHidden(ctx)
	}
	if !relied {
		r.script.Unread = err != nil && !absent(r.family, err) && concerns(want, r.family)
		return context.Cause(ctx)
	}
	return err
}

func (l Listing) holdsOurRules() bool {
	return len(l[admitChain].Rules)+len(l[guardChain].Rules) > 0
}

// concerns reports whether a network has accepts in a family, as it does on either
// backend, or a container that must lose its rules has an address there.
func concerns(want firewall.Target, family model.Family) bool {
	return want.Uses(model.NFTables, family) || slices.ContainsFunc(want.Removals, func(r model.Removal) bool {
		return slices.ContainsFunc(r.Addrs, func(addr netip.Addr) bool { return model.FamilyOf(addr) == family })
	})
}

// diff works out the script that would turn the rules into want, and returns its report.
func (r *ruleset) diff(want firewall.Target) firewall.Findings {
	if r.have == nil {
		return r.script.Findings
	}
	s := &r.script
	if fault := r.have.Fault(); fault != nil && want.Uses(model.IPTables, r.family) {
		s.Fault = fmt.Errorf("%s: %w", r.name, fault)
	}
	diffShared(s, r.have, want, r.family)
	diffNetworks(s, r.have, want, r.family)
	diffNomadBypass(s, r.have, want)
	if r.have.Illegible(dnatChain.Table) {
		diffHidden(s, r.hidden, want)
	} else {
		diffPorts(s, r.have, want, r.family)
		diffExemptions(s, r.have, want, r.family)
	}
	s.attribute(r.name)
	return s.Findings
}
