package policy

import (
	"context"
	"fmt"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// gates is the model.Syncer that opens the gates of tables that have come back. It does so after the
// host lock, once the review has ended the forbidden connections that were tracked meanwhile.
type gates struct {
	realms []spec.Realm
	host   *reconcile.Host
	review *review
}

func (g gates) Diff(ctx context.Context) model.Report {
	report, _ := g.closed(ctx)
	return report
}

func (g gates) Apply(ctx context.Context) model.Report {
	report, closed := g.closed(ctx)
	if len(closed) == 0 {
		return report
	}
	ticket, err := tables.NewTicket(ctx, g.host.NFT(), closed)
	if err != nil {
		report.Fail(g.review.failure, err)
		return report
	}
	report.Later = g.review.add(g.host, tables.Findings{Outdated: true})
	report.Later = append(report.Later, func(ctx context.Context) model.Report { return g.open(ctx, ticket) })
	return report
}

// closed returns the tables whose gates are closed, with the drift that this is.
func (g gates) closed(ctx context.Context) (report model.Report, all []nft.TableID) {
	for _, d := range g.realms {
		closed, err := tables.Closed(ctx, g.host.NFT(), tables.IDs(d))
		report.Fail(g.review.failure, err)
		if len(closed) > 0 {
			report.Note(model.Missing, "the pass marks without which the guard of the policy "+d.File+" drops all traffic")
		}
		all = append(all, closed...)
	}
	return report, all
}

func (g gates) open(ctx context.Context, ticket tables.Ticket) (report model.Report) {
	if !g.review.succeeded {
		return report // It has reported why, and the next call tries again.
	}
	defer g.host.NFT().Close()
	if err := ticket.Open(ctx, g.host.NFT()); err != nil {
		report.Fail(g.review.failure, fmt.Errorf("open the policy's guard: %w", err))
	}
	return report
}
