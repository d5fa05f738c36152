package registry

import (
	"context"
	"strconv"
	"strings"

	"nomad-bridge-cni/internal/model"
)

// Markers is the index of each change marker, by its name. Only that index counts, which each write raises.
type Markers map[string]uint64

// isShard tells the markers of shards from those that ask something of agents.
func isShard(marker string) bool { return marker != callMarker && marker != confirmMarker }

// markShards has every agent list the shards of these changes.
func (r Registry) markShards(ctx context.Context, changes []change) error {
	var changed []string
	for _, c := range changes {
		changed = model.Union(changed, shardOf(c.Subnet))
	}
	for _, shard := range changed {
		if _, err := r.touch(ctx, r.markersDir()+shard, map[string]string{}); err != nil {
			return err
		}
	}
	return nil
}

// touch writes a variable with a nonce, since its index need not rise for the same items.
func (r Registry) touch(ctx context.Context, path string, items map[string]string) (uint64, error) {
	items["nonce"] = strconv.FormatUint(r.Rand.Uint64(), 36)
	return r.Store.Put(ctx, path, items)
}

// AwaitMarkers returns once a marker may have changed since an earlier call, which returned the
// index after. For 0 it does not wait. Any server answers it, and it may run beside any other call.
func (r Registry) AwaitMarkers(ctx context.Context, after uint64) (Markers, uint64, error) {
	return r.markersAt(ctx, r.anyServer(), after)
}

func (r Registry) markersAt(ctx context.Context, store Store, after uint64) (Markers, uint64, error) {
	indexes, latest, err := store.Await(ctx, r.markersDir(), after)
	markers := Markers{}
	for path, index := range indexes {
		markers[strings.TrimPrefix(path, r.markersDir())] = index
	}
	return markers, latest, err
}
