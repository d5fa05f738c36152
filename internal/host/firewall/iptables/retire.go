package iptables

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/model"
)

// Retirement is what RetireShared found.
type Retirement struct {
	Removed []model.Drift
	// Kept says which shared chains stay, and why.
	Kept []string
	// OthersForward says that some other program has rules for forwarded packets.
	OthersForward bool
}

// RetireShared removes the chains that we share with the stock plugins, unless anyone
// else has put a rule in them. With dryRun it changes nothing, and takes our own chains
// and those of gone for removed.
func RetireShared(ctx context.Context, gone []model.Removal, dryRun bool) (r Retirement, err error) {
	for _, family := range model.Families {
		c, familyErr := find(ctx, family)
		if familyErr == nil {
			familyErr = r.retireIn(ctx, c, gone, dryRun)
		}
		if !absent(family, familyErr) {
			err = errors.Join(err, familyErr)
		}
	}
	return r, err
}

func (r *Retirement) retireIn(ctx context.Context, c command, gone []model.Removal, dryRun bool) error {
	have, err := c.list(ctx)
	if err != nil {
		return err
	}
	var s script
	kept := len(r.Kept)
	r.retire(&s, without(have, gone))
	for i := kept; i < len(r.Kept); i++ {
		r.Kept[i] = c.name + " " + r.Kept[i]
	}
	s.attribute(c.name)
	r.Removed = append(r.Removed, s.Drift...)
	if dryRun {
		return nil
	}
	return c.write(ctx, s)
}

// without returns the listing as it is once our own chains and some containers' are gone.
func without(have Listing, gone []model.Removal) Listing {
	names := map[string]bool{}
	for _, own := range ownChains {
		names[own.Name] = true
	}
	for _, removal := range gone {
		names[portChain(removal.Owner).Name] = true
		names[masqueradeChain(removal.Owner).Name] = true
	}
	ours := func(spec string) bool {
		return names[target(spec)] || isExemption(spec) || isBypass(spec)
	}
	rest := Listing{}
	for chain, content := range have {
		if !names[chain.Name] {
			rest[chain] = Content{Rules: slices.DeleteFunc(slices.Clone(content.Rules), ours)}
		}
	}
	return rest
}

func (r *Retirement) retire(s *script, have Listing) {
	if have.has(canary) {
		s.Note(model.Stale, "chain "+canary.String())
		s.remove(have, canary)
	}
	if len(have[dnatChain].Rules) == 0 {
		removeHostportChains(s, have)
	}
	if have.has(dnatChain) && !s.removes(dnatChain) {
		r.Kept = append(r.Kept, "CNI-HOSTPORT chains, which hold the ports of stock containers")
	}
	if have.has(forwardChain) {
		r.retireForward(s, have)
	}
	for _, chain := range []Chain{filterForward, postrouting} {
		r.OthersForward = r.OthersForward || slices.ContainsFunc(have[chain].Rules, func(spec string) bool {
			return target(spec) != forwardChain.Name && target(spec) != masqChain.Name
		})
	}
}

// retireForward removes CNI-FORWARD if it leads only to empty admin chains, and those.
func (r *Retirement) retireForward(s *script, have Listing) {
	admins := map[string]bool{}
	for _, spec := range have[forwardChain].Rules {
		admin := Chain{"filter", target(spec)}
		if Split(spec).Value("--comment") != adminComment {
			r.Kept = append(r.Kept, "chain "+forwardChain.String()+", which holds other programs' rules")
			return
		}
		if len(have[admin].Rules) > 0 {
			r.Kept = append(r.Kept, "chain "+admin.String()+", which holds rules that are not ours, and the jumps to it")
			return
		}
		admins[admin.Name] = true
	}
	s.Note(model.Stale, "chain "+forwardChain.String())
	s.remove(have, forwardChain, have.referrers(forwardChain)...)
	for _, name := range slices.Sorted(maps.Keys(admins)) {
		admin := Chain{"filter", name}
		if len(have.referrers(admin)) == 1 {
			s.Note(model.Stale, "chain "+admin.String())
			s.remove(have, admin)
		}
	}
}

// referrers returns the names of the chains that jump or go to c.
func (l Listing) referrers(c Chain) (names []string) {
	leadsHere := func(spec string) bool { return strings.HasSuffix(spec, " "+c.Name) }
	for from, content := range l {
		if from.Table == c.Table && slices.ContainsFunc(content.Rules, leadsHere) {
			names = append(names, from.Name)
		}
	}
	return names
}
