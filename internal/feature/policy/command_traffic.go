package policy

import (
	"context"
	"time"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/inspect"
	"nomad-bridge-cni/internal/feature/policy/logbook"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/feature/policy/traffic"
	"nomad-bridge-cni/internal/linux/conntrack"
	"nomad-bridge-cni/internal/linux/nft"
)

// Flows implements inspect.Source.
func (c commands) Flows(ctx context.Context, network string) (traffic.Record, error) {
	h, err := c.OpenHost()
	if err != nil {
		return traffic.Record{}, err
	}
	contents, err := h.Contents()
	if err != nil {
		return traffic.Record{}, err
	}
	if network == "" && len(PartOf(contents.Snapshot).networks()) > 0 {
		return ownFlows(ctx, h)
	}
	realm, stored, err := storedRealm(contents.Snapshot, network)
	if err != nil {
		return traffic.Record{}, err
	}
	if !stored {
		return traffic.Record{}, command.Usagef(`no policy is in force, so no flows are counted; ` +
			`set "policyFile" to a file that has {"version": 1}, which allows everything, and run ` + "`policy apply`")
	}
	seen, err := ownFlows(ctx, h)
	return seen.Where(realm.hasFlow), err
}

// ownFlows is FlowsOn for a command that asks no other node.
func ownFlows(ctx context.Context, h *reconcile.Host) (traffic.Record, error) {
	seen, err := FlowsOn(ctx, h)
	return seen.OfOneNode(), err
}

func (d StoredRealm) hasFlow(f traffic.Flow) bool { return d.Network(f.Network) != nil }

// FlowsOn returns the flows that a host has seen on the networks that are under a policy now. It changes nothing.
func FlowsOn(ctx context.Context, h *reconcile.Host) (traffic.Record, error) {
	clerk, meanings, err := readTraffic(ctx, h)
	if err != nil || len(meanings) == 0 {
		return traffic.Record{}, err
	}
	_, err = conntrack.List(func(c conntrack.Connection) bool {
		for _, m := range meanings {
			if c.Replied && c.Mark != tables.EndedMark && !c.Master.IsValid() {
				clerk.CreditOpen(m, c.Original.Src, c.Reply.Src, spec.Protocol(c.Protocol))
			}
		}
		return false
	})
	part := storedPart(h.Store)
	return clerk.Book().Where(func(f traffic.Flow) bool { return part.RealmOf(f.Network) != nil }), err
}

// readTraffic returns the logbook, with the kernel's counts added in memory.
func readTraffic(ctx context.Context, h *reconcile.Host) (clerk *logbook.Clerk, meanings []*logbook.Meaning, err error) {
	part, err := FilesIn(h.Store).Read()
	if err != nil || len(part.Realms) == 0 {
		return logbook.In(h.Store).Read().Open(time.Now()), nil, err
	}
	var conn nft.Conn
	defer conn.Close()
	err = collecting(ctx, h, &conn, part.Realms, func(c *collection) error {
		if err := c.readLedger(); err != nil {
			return err
		}
		clerk, meanings = c.clerk(), c.meanings
		return nil
	})
	return clerk, meanings, err
}

// Drops implements inspect.Source.
func (c commands) Drops(ctx context.Context) (inspect.Drops, error) {
	h, err := c.OpenHost()
	if err != nil {
		return inspect.Drops{}, err
	}
	drops, err := DropsOn(ctx, h)
	if err != nil {
		return drops, err
	}
	contents, err := h.WholeContents()
	if err != nil {
		return drops, err
	}
	realms, err := evaluatorsOf(realmsIn(contents.Snapshot))
	drops.Warnings = inspect.WarningsIn(realms...)
	return drops, err
}

// DropsOn returns what a host's policies have denied of late, the most recent first. It has no warnings.
func DropsOn(ctx context.Context, h *reconcile.Host) (inspect.Drops, error) {
	clerk, meanings, err := readTraffic(ctx, h)
	if err != nil {
		return inspect.Drops{}, err
	}
	drops := inspect.Drops{InForce: len(meanings) > 0}
	for _, d := range clerk.Book().Denials {
		d.Seconds = int(time.Since(d.Last).Seconds())
		drops.Flows = append(drops.Flows, d.DeniedFlow)
	}
	inspect.SortDrops(drops.Flows)
	return drops, nil
}
