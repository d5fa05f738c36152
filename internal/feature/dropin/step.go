package dropin

import (
	"context"

	"nomad-bridge-cni/internal/core/attach"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/result"
)

// step is one call to this binary under a stock plugin's name.
type step struct {
	// link is the path through which the runtime has called.
	link string
	call config.Call
	// input is the stock plugin's entry in the conflist, with what the runtime adds to it.
	input    config.Object
	settings settings
	// deliver hands the result of an ADD to the runtime.
	deliver attach.Deliver
}

func (s step) serve(ctx context.Context, h *reconcile.Host) error {
	if s.input.Type() == config.TypeLoopback {
		return s.loopback()
	}
	leave, err := s.enter(ctx, h)
	if err != nil {
		return err
	}
	defer leave()
	if s.settings.builtin() {
		h.UseHelper()
	}
	if s.input.Type() == config.TypeBridge {
		return s.bridge(ctx, h)
	}
	return s.afterBridge(ctx, h)
}

func (s step) key() model.Key { return model.KeyOf(s.call.ContainerID, s.call.IfName) }

// configure returns the configuration that the step's entry amounts to, together with the settings
// and with the entries that earlier calls have shown.
func (s step) configure(h *reconcile.Host, earlier entries) (*config.Network, error) {
	keys := s.settings.keys
	if s.settings.err != nil {
		keys = keysInForce(h, s.input)
	}
	return earlier.with(s.input).assemble(h.Features.Schema(), keys, s.input)
}

// deliverPrev passes on the result of the step before.
func (s step) deliverPrev() error {
	prev, _ := s.input.Lookup("prevResult")
	res, err := result.Decode(prev)
	if err != nil {
		return err
	}
	return s.deliver(res)
}
