package dropin

import (
	"context"

	"nomad-bridge-cni/internal/core/attach"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/model/config"
)

// Feature implements reconcile.Feature and plugin.StandIn. It keeps no files: what it must remember
// is in the Note of a network or a record.
type Feature struct{ reconcile.Stateless }

// StandsInFor returns the stock plugins under whose names the binary can be called.
func (Feature) StandsInFor() []string { return Steps }

// About is what a link prints when it is run with no command.
func (Feature) About(name string) string { return About(name) }

// Real finds the stock plugin that a link stands in for.
func (Feature) Real(name string, dirs []string) (string, error) { return Real(name, dirs) }

// Accept reads the settings for a call made through the link at path, and returns the work that serves it.
func (Feature) Accept(schema config.Schema, path string, call config.Call, input config.Object) (config.Options, attach.Work) {
	step := Step{Path: path, Call: call, Input: input, Settings: ReadSettings(schema)}
	return step.Settings.Options, func(ctx context.Context, h *reconcile.Host, deliver attach.Deliver) error {
		step.Deliver = deliver
		return step.Serve(ctx, h)
	}
}
