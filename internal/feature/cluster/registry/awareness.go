package registry

import (
	"context"
	"net/netip"

	"nomad-bridge-cni/internal/nomad"
)

// A node can ask all others to confirm that they have what it has announced. It rewrites one marker for
// that. Each agent that finds the marker changed, at once or after any time, catches up and then rewrites
// its own confirmation. So requests cannot get lost, and many share one confirmation.

const confirmMarker = "confirm"

func (r Registry) confirmationsDir() string { return r.dir() + "confirmations/" }

func (r Registry) confirmationPath(subnet netip.Prefix) string {
	return r.confirmationsDir() + nomad.Addr(subnet.Addr())
}

// AskToConfirm returns the index of the request.
func (r Registry) AskToConfirm(ctx context.Context) (uint64, error) {
	return r.Channel().Touch(ctx, r.Channel().MarkerPath(confirmMarker), map[string]string{})
}

// LastRequest returns the index of the latest request that has been heard of, or 0.
func (d *Directory) LastRequest() uint64 { return d.Marker(confirmMarker) }

// Confirm says that the node with this first subnet has put into force all that was announced before a
// request. It does nothing if there has been a later request, which would take the confirmation for its own.
func (r Registry) Confirm(ctx context.Context, subnet netip.Prefix, request uint64) error {
	latest, err := r.Store.Read(ctx, r.Channel().MarkerPath(confirmMarker))
	if err != nil || latest.Index != request {
		return err
	}
	_, err = r.Channel().Touch(ctx, r.confirmationPath(subnet), map[string]string{})
	return err
}

// Confirmations has the index of each node's confirmation, by its path.
type Confirmations map[string]uint64

// AwaitConfirmations returns once one may have changed since an earlier call, which returned the index after.
func (r Registry) AwaitConfirmations(ctx context.Context, after uint64) (Confirmations, uint64, error) {
	return r.anyServer().Await(ctx, r.confirmationsDir(), after)
}

// HasConfirmed reports whether the node with this first subnet has confirmed since a request.
func (r Registry) HasConfirmed(all Confirmations, subnet netip.Prefix, request uint64) bool {
	return all[r.confirmationPath(subnet)] > request
}
