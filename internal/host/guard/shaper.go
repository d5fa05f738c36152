package guard

import (
	"context"
	"time"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/linux/tc"
	"nomad-bridge-cni/internal/model"
)

// The bandwidth plugin fails on a veth that has our qdisc. So if it is chained after us, and the kernel
// has no tcx, the guards wait until it has run. That is a moment after the ADD, and before any task starts.

// WaitsForShaper reports whether a veth's guards may have been put off.
func WaitsForShaper(veth model.Veth) bool {
	if veth.Shaper.DueBy <= ledger.Now() {
		return false
	}
	if link, _ := rtnl.Host.LinkAt(veth.Index); link == nil {
		return false
	}
	have, err := tc.Read(veth.Index)
	return err == nil && !have.UsesQdisc() && !have.CanUseTCX()
}

// AwaitShaper returns once a veth's guards need wait no longer.
func AwaitShaper(ctx context.Context, veth model.Veth) {
	for WaitsForShaper(veth) && ctx.Err() == nil {
		pace.Sleep(ctx, 5*time.Millisecond)
	}
}
