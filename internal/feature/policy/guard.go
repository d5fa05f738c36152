package policy

import (
	"context"
	"slices"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/host/guard"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/linux/xfrm"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// addGuard adds the guard to what the feature wants, whose tables must be filled in. It always sets Open.
func addGuard(wants *reconcile.Wants, s desired.Snapshot, realms []spec.Realm, pending *review) {
	part := PartOf(s)
	plan := planGuard(s, realms, wants.Tables.Want)
	if part.guard == nil { // The fast path only has to guard a new container's veth.
		wants.Open = plan.attach()
		if len(s.InForce()) == 0 {
			wants.Close = removeAll{}
		}
		return
	}
	for _, name := range part.guard.openAtOnce {
		wants.Tables.Want = tables.Opened(wants.Tables.Want, name)
	}
	wants.Close = plan.remove(part.guard, s)
	wants.Open = plan.install(part.guard, pending)
}

// guardPlan says where the guard belongs. It goes on after the tables that give its pass marks, and comes
// off before them. It follows from the wanted tables, so it covers the containers whose records are lost.
type guardPlan struct {
	// realms are those that are enforced, and inet has the inet table of each.
	realms []spec.Realm
	inet   []nft.Table
	// links are those of the realms. lost are those of the tables that have lost their realm, and
	// which keep the guard if they have it. audited are those of the other tables.
	links, lost, audited []tables.Links
	// shapers has what the records say of each veth, by its name.
	shapers map[string]model.Shaper
}

func planGuard(s desired.Snapshot, realms []spec.Realm, wanted []nft.Table) guardPlan {
	p := guardPlan{realms: enforced(realms), shapers: map[string]model.Shaper{}}
	if len(p.realms) > 0 {
		for _, veth := range desired.OwnLinks(s.Attachments...).Veths {
			p.shapers[veth.Name] = veth.Shaper
		}
	}
	for _, d := range p.realms {
		at := slices.IndexFunc(wanted, func(t nft.Table) bool { return t.TableID == tables.IDs(d)[0] })
		links := tables.LinksOf(wanted[at].Elements)
		links.Bridges = model.Union(links.Bridges, d.Bridges...)
		p.inet = append(p.inet, wanted[at])
		p.links = append(p.links, links)
	}
	for _, table := range wanted {
		isEnforced := slices.ContainsFunc(p.inet, func(t nft.Table) bool { return t.Name == table.Name })
		switch {
		case isEnforced || table.TableID != nft.Inet(table.Name):
		case slices.Contains(PartOf(s).Orphans.Tables, table.Name):
			p.lost = append(p.lost, tables.LinksOf(table.Elements))
		default:
			p.audited = append(p.audited, tables.LinksOf(table.Elements))
		}
	}
	return p
}

func (p guardPlan) attach() guard.Attach {
	attach := guard.Attach{Kind: policyGuard}
	for i, d := range p.realms {
		attach.Links = append(attach.Links, guardsFor(p.links[i], d.PTP)...)
	}
	for i, link := range attach.Links {
		attach.Links[i].Shaper = p.shapers[link.Name]
	}
	return attach
}

func (p guardPlan) blocks() (blocks []xfrm.Block) {
	for _, d := range p.realms {
		blocks = model.Union(blocks, blocksFor(d.PTP)...)
	}
	return blocks
}

// releases reports whether a link is to lose the guard. That takes proof that no policy is meant for
// it: a link that nothing is known about may have lost its records along with the tables. known has
// all networks of the ledger.
func (p guardPlan) releases(l guardedLink, known spec.Realm) bool {
	has := func(links tables.Links) bool { return links.Has(l.Name) }
	if slices.ContainsFunc(p.realms, l.in) || slices.ContainsFunc(p.links, has) || slices.ContainsFunc(p.lost, has) {
		return false
	}
	return l.vacant || l.in(known) || slices.ContainsFunc(p.audited, has)
}

// remove returns the syncer that removes what is left of the guard where no policy is enforced.
func (p guardPlan) remove(facts *guardFacts, s desired.Snapshot) model.Syncer {
	known := everyNetwork(s)
	detach := guard.Detach{Kind: policyGuard}
	var staying []guardedLink
	for _, l := range facts.links {
		if p.releases(l, known) {
			detach.Links = append(detach.Links, l.Link)
		} else {
			staying = append(staying, l)
		}
	}
	wanted := p.blocks()
	unwanted := slices.DeleteFunc(slices.Clone(facts.blocks), func(b xfrm.Block) bool {
		serves := func(l guardedLink) bool { return l.leadsTo(b.From) && !slices.ContainsFunc(p.realms, l.in) }
		return slices.Contains(wanted, b) || slices.ContainsFunc(staying, serves)
	})
	return model.Syncers{detach, blockChanges{blocks: unwanted, unwanted: true}}
}

// install returns the syncer that puts the guard in place, and has the gates opened after the review.
func (p guardPlan) install(facts *guardFacts, pending *review) model.Syncer {
	if !facts.bridgesFiltered { // Their packets would get no pass mark. The core reports the cause.
		p.links = slices.Clone(p.links)
		for i, links := range p.links {
			p.links[i] = tables.Links{PTP: links.PTP}
		}
	}
	missing := slices.DeleteFunc(p.blocks(), func(b xfrm.Block) bool { return slices.Contains(facts.blocks, b) })
	blocks := blockChanges{blocks: missing, failure: pending.failure}
	gated := slices.DeleteFunc(slices.Clone(p.realms), func(d spec.Realm) bool {
		return slices.Contains(facts.openAtOnce, tables.TableName(d.File))
	})
	return model.Syncers{rehook{p, facts, pending.failure}, p.attach(), blocks, gates{gated, facts.host, pending}}
}

// blockChanges is the model.Syncer that adds some blocks, or deletes them if they are unwanted.
type blockChanges struct {
	blocks   []xfrm.Block
	unwanted bool
	failure  model.Failure
}

func (c blockChanges) Diff(context.Context) (report model.Report) {
	kind := model.Missing
	if c.unwanted {
		kind = model.Stale
	}
	for _, b := range c.blocks {
		report.Note(kind, "the policy's xfrm guard of "+b.From.String())
	}
	return report
}

func (c blockChanges) Apply(ctx context.Context) model.Report {
	report := c.Diff(ctx)
	failure := model.Failure{Area: policyGuard.Area, Networks: c.failure.Networks}
	for _, b := range c.blocks {
		change := b.Add
		if c.unwanted {
			change = b.Delete
		}
		report.Fail(failure, change())
	}
	return report
}

// rehook is the model.Syncer that calls tables.Rehook for each realm with a bridge that is new to
// the guard. It finds no drift of its own.
type rehook struct {
	plan    guardPlan
	facts   *guardFacts
	failure model.Failure
}

func (rehook) Diff(context.Context) model.Report { return model.Report{} }

func (r rehook) Apply(ctx context.Context) (report model.Report) {
	isNew := func(bridge string) bool {
		return !slices.ContainsFunc(r.facts.links, func(l guardedLink) bool { return l.Name == bridge })
	}
	for i, table := range r.plan.inet {
		if slices.ContainsFunc(r.plan.links[i].Bridges, isNew) {
			report.Fail(r.failure, tables.Rehook(ctx, r.facts.host.NFT(), table))
		}
	}
	return report
}

// removeAll is the model.Syncer for a ledger without networks whose host has not been observed, as in `reset`.
type removeAll struct{}

func (l removeAll) Diff(ctx context.Context) model.Report { return l.sync(ctx, model.Syncer.Diff) }

func (l removeAll) Apply(ctx context.Context) model.Report { return l.sync(ctx, model.Syncer.Apply) }

func (removeAll) sync(ctx context.Context, run func(model.Syncer, context.Context) model.Report) (report model.Report) {
	facts, err := findGuard(true, true)
	if err != nil {
		report.Fail(model.Failure{Area: policyGuard.Area}, err)
		return report
	}
	return run(guardPlan{}.remove(facts, desired.Snapshot{}), ctx)
}
