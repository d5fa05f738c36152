package reconcile

import (
	"context"
	"slices"

	"nomad-bridge-cni/internal/host/guard"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// The guards of package guard take part in each of the three stages. They only back up rules of the
// firewall, so a kernel that cannot have them stops no network. doctor names what it lacks.

// guardState is those guards in a comparison.
type guardState struct {
	guard.Wanted
	// marksLoopback says that the table of pass marks must serve the guard of 127.0.0.0/8.
	marksLoopback bool
	// passMarksErr is why that table is not in order.
	passMarksErr error
}

// closeGuards works out which guards are wanted, and removes the others. It follows the undoing of
// unused. The bridges in disowned need none.
func (c *comparison) closeGuards(ctx context.Context, unused model.Unused, disowned []string) {
	shared := guard.Shared(c.Snapshot, c.State)
	c.guards = guardState{Wanted: shared, marksLoopback: len(shared.Loopback.Links) > 0}
	var links []model.Link
	var err error
	if c.looksAtEveryGuard() {
		c.guards.Wanted = shared.With(c.Snapshot, c.State.Rules, c.Snapshot.Attachments...)
		links, err = rtnl.Host.Links()
	} else {
		if rec := RecordPut(c.edits); rec != nil {
			c.guards.Wanted = shared.With(c.Snapshot, c.State.Rules, rec)
		}
		links, err = rtnl.Host.LinksOfKind("bridge")
	}
	c.Tolerate("cannot look for unused guards", err)

	// A dry run still sees what the real one has undone by now.
	links = slices.DeleteFunc(links, func(link model.Link) bool { return slices.Contains(unused.Links, link.Name) })
	unwanted, kept, err := c.guards.Unwanted(links, slices.Concat(disowned, unused.Localnet))
	c.Tolerate("cannot look for unused guards", err)
	c.guards.marksLoopback = c.guards.marksLoopback || kept
	c.Add(c.sync(ctx, unwanted))
}

// looksAtEveryGuard reports whether the veths of other containers than the edit's own are worth a look.
func (c *comparison) looksAtEveryGuard() bool {
	changesAccess := len(c.accessSet()) > 0 || len(EditsOf[PutRecord](c.edits)) == 0
	return changesAccess || !c.cache.linksHold || c.Depth == Thorough
}

// syncPassMarks makes the table of pass marks match.
func (c *comparison) syncPassMarks(ctx context.Context) model.Report {
	tables := Tables{Prefix: guard.TableName, Want: guard.Tables(c.State.Rules, c.guards.marksLoopback)}
	report := c.sync(ctx, tableSyncer{c.Host, tables})
	c.guards.passMarksErr = report.Err()
	if c.guards.passMarksErr != nil {
		c.Tolerate("a flush of the firewall would lift its guards", c.guards.passMarksErr)
		return model.Report{}
	}
	return report
}

// openGuards puts the wanted guards on their links.
func (c *comparison) openGuards(ctx context.Context) {
	if c.guards.passMarksErr == nil {
		c.Add(c.sync(ctx, optionalGuards{c.Host, c.guards.Wanted}))
	}
}

// ownGuards returns the syncer for the guards of one record's veths, on the fast path.
func (h *Host) ownGuards(s desired.Snapshot, rules model.Rules, rec *model.Attachment) model.Syncer {
	return optionalGuards{h, guard.Wanted{}.With(s, rules, rec)}
}

// optionalGuards is the model.Syncer that attaches the guards, and only logs a failure.
type optionalGuards struct {
	host *Host
	guard.Wanted
}

func (g optionalGuards) Diff(ctx context.Context) model.Report {
	report := g.tolerate(model.Syncers{g.Loopback, g.Published}.Diff(ctx))
	if !report.Clean() && !guard.Possible() {
		return model.Report{}
	}
	return report
}

func (g optionalGuards) Apply(ctx context.Context) model.Report {
	report := g.Loopback.Apply(ctx)
	if len(g.Published.Links) == 0 {
		return g.tolerate(report)
	}
	// Without its pass marks this guard would close the mapped ports, and the fast path has not looked for them.
	if marked, _ := g.host.nft.Exists(ctx, nft.Inet(guard.TableName)); marked {
		report.Add(g.Published.Apply(ctx))
	}
	return g.tolerate(report)
}

func (g optionalGuards) tolerate(report model.Report) model.Report {
	g.host.Tolerate("a flush of the firewall would lift its guards", report.Err())
	return model.Report{Drift: report.Drift}
}
