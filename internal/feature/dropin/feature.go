package dropin

import (
	"context"
	"fmt"

	"nomad-bridge-cni/internal/core/attach"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/model/config"
)

// Feature implements reconcile.Feature and plugin.StandIn. It keeps no files: what it must remember
// is in the Note of a network or a record.
type Feature struct{ reconcile.Stateless }

// stockPlugins are those that this binary can stand in for, in the order of Nomad's built-in conflist.
var stockPlugins = []string{config.TypeLoopback, config.TypeBridge, config.TypeFirewall, config.TypePortmap}

// StandsInFor returns the stock plugins under whose names the binary can be called.
func (Feature) StandsInFor() []string { return stockPlugins }

// stockRelease is the release of the stock plugins whose behaviour the drop-in matches.
const stockRelease = "v1.10.0"

// About is what a link prints when it is run with no command. Nomad takes the first version in the
// text for the plugin's, and compares it with the numbers of stock releases.
func (Feature) About(name string) string {
	return fmt.Sprintf("CNI %s plugin %s equivalent, served by %s v%s", name, stockRelease, config.PluginName, config.Release)
}

// Real finds the stock plugin that a link stands in for.
func (Feature) Real(name string, dirs []string) (string, error) { return findStock(name, dirs) }

// Accept reads the settings for a call made through the link at path, and returns the work that serves it.
func (Feature) Accept(schema config.Schema, path string, call config.Call, input config.Object) (config.Options, attach.Work) {
	s := step{link: path, call: call, input: input, settings: loadSettings(schema)}
	return s.settings.options, func(ctx context.Context, h *reconcile.Host, deliver attach.Deliver) error {
		s.deliver = deliver
		return s.serve(ctx, h)
	}
}
