package dropin

import (
	"context"

	"nomad-bridge-cni/internal/core/attach"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/model/config"
)

// bridge makes, checks or removes a whole attachment. It serves only a network whose gateway is
// the host, or a container that has a record already.
func (s step) bridge(ctx context.Context, h *reconcile.Host) error {
	var remembered entries
	if stored := h.Store.Network(s.input.Name()); stored != nil {
		remembered = entriesIn(stored.Note)
	}
	cfg, cfgErr := s.configure(h, remembered)
	hostIsGateway := cfgErr == nil && cfg.Delegates[0].Link.Gateway
	if !hostIsGateway && !h.Store.Recorded(s.key()) {
		return attach.ErrNotOurs
	}

	// DEL and CHECK can work from the record, so they go on with a faulty configuration.
	switch command := s.call.Command; {
	case command == config.Del:
		return attach.Del(ctx, h, cfg, cfgErr, s.call)
	case command == config.Check:
		return attach.Check(ctx, h, cfg, cfgErr, s.call)
	case cfgErr != nil:
		return cfgErr
	case command == config.GC:
		return attach.GC(ctx, h, cfg, s.call)
	case command == config.Status:
		return attach.Status(ctx, h, cfg, s.call)
	}
	return s.addBridge(ctx, h, cfg)
}

func (s step) addBridge(ctx context.Context, h *reconcile.Host, cfg *config.Network) error {
	if s.settings.err != nil {
		return s.settings.err
	}
	runOnly(cfg, config.TypeBridge)
	// Stock bridge drops the result of the step before, and the later steps count on that.
	cfg.PrevResult = nil
	err := attach.Add(ctx, h, cfg, s.call, s.deliver)
	return blameSettings(h, err)
}
