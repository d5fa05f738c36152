package journal

import (
	"context"
	"maps"
	"time"

	"nomad-bridge-cni/internal/nomad"
)

// journalWait is how long a query waits for the journal. A restored snapshot ends no query, so that
// is how long it can go unnoticed.
const journalWait = 4 * time.Second

// RestAmong returns the pause after an answer that has brought news. It grows with the peers, so that
// the servers' load has a bound however often the cluster changes: 500 requests a second, or
// 1.25 from each node if that is more.
func RestAmong(peers int) time.Duration {
	return min(10*time.Millisecond+time.Duration(peers)*2*time.Millisecond, 800*time.Millisecond)
}

// Listener describes the loops that wait for a channel's news. Each has a connection of its own, and runs
// until its context ends. After a restore they must be started again, since they may wait for an index
// that the servers no longer have.
type Listener struct {
	Connect nomad.Connect
	// Dir is the channel's.
	Dir string
	// Peers returns how many other nodes there are now.
	Peers func() int
}

// ListenToJournal passes on every answer, since even an unchanged one tells of a restore if the follower has
// seen a later. It passes on every error too.
func ListenToJournal[C Change[C]](ctx context.Context, l Listener, heard func(Journal[C], error)) {
	query := func(client *nomad.Client, after uint64) (uint64, time.Duration, error) {
		client.Wait = journalWait
		j, index, err := Await[C](ctx, Open(client, l.Dir), after)
		if err == nil {
			heard(j, nil)
		}
		return index, RestAmong(l.Peers()), err
	}
	// Rebuilt servers refuse the old token. Once it is replaced, others may be waiting for this node to be back.
	nomad.Repeat(ctx, l.Connect, nomad.Retry{Eager: true}, query, func(err error) { heard(Journal[C]{}, err) })
}

// ListenToMarkers passes on the markers whenever one has changed, and after each new connection.
func (l Listener) ListenToMarkers(ctx context.Context, heard func(Markers)) {
	list := func(client *nomad.Client, after uint64) (Markers, uint64, error) {
		return Open(client, l.Dir).AwaitMarkers(ctx, after)
	}
	ListenToIndexes(ctx, l, list, heard)
}

// ListenToIndexes is ListenToMarkers for any blocking list of variables. It keeps errors to itself, since
// ListenToJournal meets the same faults.
func ListenToIndexes[Indexes ~map[string]uint64](
	ctx context.Context, l Listener, list func(client *nomad.Client, after uint64) (Indexes, uint64, error), heard func(Indexes),
) {
	var last Indexes
	query := func(client *nomad.Client, after uint64) (uint64, time.Duration, error) {
		indexes, index, err := list(client, after)
		if err != nil {
			return 0, 0, err
		}
		// A list does not block if any variable has been written since the last. On busy servers it
		// would never get to block again after a rest. A list of nothing ends at any write, and must rest.
		unchanged := after != 0 && maps.Equal(indexes, last)
		if unchanged && len(indexes) > 0 {
			return index, 0, nil
		}
		if !unchanged {
			last = indexes
			heard(indexes)
		}
		return index, RestAmong(l.Peers()), nil
	}
	nomad.Repeat(ctx, l.Connect, nomad.Retry{}, query, func(error) {})
}
