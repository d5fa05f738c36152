package journal

import (
	"context"
	"strconv"
	"strings"
)

// Markers is the index of each change marker, by its name. Only that index counts, which each write raises.
type Markers map[string]uint64

// MarkerPath returns the variable of a marker. Those of the shards have numbers for names. A channel's user
// may add others, to ask something of all readers.
func (c Channel) MarkerPath(name string) string { return c.Dir + "bells/" + name }

func isShard(marker string) bool {
	_, err := strconv.Atoi(marker)
	return err == nil
}

// AwaitMarkers returns once a marker may have changed since an earlier call, which returned the
// index after. For 0 it does not wait. Any server answers it, and it may run beside any other call.
func (c Channel) AwaitMarkers(ctx context.Context, after uint64) (Markers, uint64, error) {
	return c.markersAt(ctx, c.Nearest(), after)
}

func (c Channel) markersAt(ctx context.Context, store Store, after uint64) (Markers, uint64, error) {
	dir := c.MarkerPath("")
	indexes, latest, err := store.Await(ctx, dir, after)
	markers := Markers{}
	for path, index := range indexes {
		markers[strings.TrimPrefix(path, dir)] = index
	}
	return markers, latest, err
}
