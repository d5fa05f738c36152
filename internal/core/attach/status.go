package attach

import (
	"context"
	"errors"

	"github.com/containernetworking/cni/pkg/types"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/driver"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
)

// Status reports whether an ADD could be served. A full pool is no failure: under
// Nomad that would block teardown, the very thing that frees addresses.
func Status(ctx context.Context, h *reconcile.Host, cfg *config.Network, call config.Call) error {
	p := h.Plan(ctx, cfg, call)
	if err := driver.FindDelegates(p); err != nil {
		return cnierr.Unavailable.Wrap(err)
	}
	rec := p.Intent(model.NoSandbox, nil)
	err := h.Plugins.Runner(rec, "").Status(ctx, rec.Steps)
	reported, ok := errors.AsType[*types.Error](err)
	if ok && reported.Code == types.ErrLimitedConnectivity {
		return err
	}
	return cnierr.Unavailable.Wrap(err)
}
