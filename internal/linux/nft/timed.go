package nft

import (
	"errors"
	"time"

	"github.com/google/nftables"
)

// Timed is an element that the kernel deletes after a while. Its set must have a Timeout.
type Timed struct {
	Set, Key string
	// Left is the time that it is to stay for, whatever it had left before. With none, it is deleted.
	Left time.Duration
}

// MaxTimed is how many of them one transaction should have, so that it fits the smallest netlink buffer.
const MaxTimed = 2000

// timedForNewSets returns the first MaxTimed of those whose sets the kernel lacks.
func timedForNewSets(timed []Timed, have KernelTable) (first []Timed) {
	for _, e := range timed {
		if !have.HasSet(e.Set) && len(first) < MaxTimed {
			first = append(first, e)
		}
	}
	return first
}

// queueTimed deletes each element before it adds it, since only Linux 6.12 and later would renew one that
// exists. It is an error to delete one that has just expired, so it first adds them all.
func (d Difference) queueTimed(batch *nftables.Conn) error {
	keys := map[string][]nftables.SetElement{}
	staying := map[string][]nftables.SetElement{}
	for _, e := range d.Timed {
		if !d.Incomplete { // A new set has nothing to delete.
			keys[e.Set] = append(keys[e.Set], nftables.SetElement{Key: []byte(e.Key)})
		}
		if e.Left >= time.Millisecond { // The kernel takes a timeout of 0 ms for none.
			staying[e.Set] = append(staying[e.Set], nftables.SetElement{Key: []byte(e.Key), Timeout: e.Left})
		}
	}
	table := d.object()
	return errors.Join(
		queueBySet(table, keys, batch.SetAddElements),
		queueBySet(table, keys, batch.SetDeleteElements),
		queueBySet(table, staying, batch.SetAddElements),
	)
}
