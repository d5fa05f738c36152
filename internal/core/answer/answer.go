// Package answer is how a feature of the agent answers the questions of nomad-bridge. It links net/http, so
// the plugin must not import it.
//
// A feature declares each inquiry.Question in a package that builds on every system. It answers them by
// implementing [Giver], and asks them with toolcommand.Ask.
package answer

import (
	"context"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/core/toolcommand"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/inquiry"
)

// Giver is a feature that answers questions.
type Giver interface {
	// Answers is called once, after Duties. It must not block.
	Answers(duty.Agent) []inquiry.Responder
}

// OnHost returns the responder for an answer that needs a handle on the host.
func OnHost[T any](a duty.Agent, q inquiry.Question[T], give func(context.Context, *reconcile.Host) (T, error)) inquiry.Responder {
	return inquiry.Respond(q, func(ctx context.Context) (value T, err error) {
		a.Work(ctx, "answer about "+q.Topic, func(ctx context.Context, h *reconcile.Host) { value, err = give(ctx, h) })
		return value, err
	})
}

// WayFinder is a feature that finds a way to Nomad by itself, which the agent then answers over too. The
// ways of each local.Source and of the agent's flags need no finding.
type WayFinder interface {
	// WayToNomad returns nil while the feature is not in use.
	WayToNomad(duty.Agent) *nomad.Config
}

// RecordHolder is a feature that keeps variables which stand for this node. In the tool it is a toolcommand.RecordKeeper.
type RecordHolder interface {
	// OwnRecords returns their paths.
	OwnRecords(ledger.Store) []string
}

// InputReporter is a feature that puts files of the operator's into force, whose revisions `status` shows.
type InputReporter interface {
	Inputs(*reconcile.Host) ([]toolcommand.Input, error)
}
