package registry

import (
	"context"
	"net/netip"
	"strconv"
	"strings"
)

// Markers is the index of each change marker, by its name.
type Markers map[string]uint64

// MarkChanged tells every agent that the variable of a node with this first subnet has changed.
func (r Registry) MarkChanged(ctx context.Context, subnet netip.Prefix) error {
	_, err := r.touch(ctx, r.markersDir()+shardOf(subnet), map[string]string{})
	return err
}

// touch writes a variable with a nonce, since its index need not rise for the same items.
func (r Registry) touch(ctx context.Context, path string, items map[string]string) (uint64, error) {
	items["nonce"] = strconv.FormatUint(r.Rand.Uint64(), 36)
	return r.Store.Put(ctx, path, items)
}

// AwaitMarkers returns once a marker may have changed since an earlier call, which returned
// the index after. For 0 it does not wait. It may run beside any other call.
func (r Registry) AwaitMarkers(ctx context.Context, after uint64) (Markers, uint64, error) {
	indexes, latest, err := r.Store.Await(ctx, r.markersDir(), after)
	markers := Markers{}
	for path, index := range indexes {
		markers[strings.TrimPrefix(path, r.markersDir())] = index
	}
	return markers, latest, err
}
