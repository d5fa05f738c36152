package agent

import (
	"slices"
	"time"

	"nomad-bridge-cni/internal/model"
)

const (
	// undoneWithin is how soon a mended thing must break again to count as undone.
	undoneWithin = 3 * time.Second
	// patience is the number of repairs in a row that may be undone, or find nothing,
	// before the next one waits. A firewall's reload takes several.
	patience     = 5
	longestPause = 30 * time.Second
)

// backoff keeps the agent from racing another program at full speed.
type backoff struct {
	// mended is what the latest repair to find anything has mended, at mendedAt.
	mended   []model.Drift
	mendedAt time.Time
	// undone counts the repairs in a row that have mended something again.
	undone int
	// fruitless counts those that have changed nothing, the latest at fruitlessAt.
	fruitless   int
	fruitlessAt time.Time
}

// afterMending returns the pause after a repair that has ended at now. noticed is when
// its drift was first seen. A pause means that someone keeps undoing the repairs.
func (b *backoff) afterMending(drift []model.Drift, noticed, now time.Time) time.Duration {
	const compared = 64
	again := slices.ContainsFunc(drift, func(d model.Drift) bool { return slices.Contains(b.mended, d) })
	if b.undone++; !again || noticed.Sub(b.mendedAt) > undoneWithin {
		b.undone = 0
	}
	b.mended, b.mendedAt = slices.Clone(drift[:min(len(drift), compared)]), now
	if b.undone < patience {
		return 0
	}
	return doubled(time.Second, b.undone-patience, longestPause)
}

// afterNothing returns the pause after a repair that took so long and did no good. A
// program that is busy with its own rules then costs a tenth of a core at most.
func (b *backoff) afterNothing(took time.Duration, now time.Time) time.Duration {
	pause := min(9*took, longestPause)
	if b.fruitless++; now.Sub(b.fruitlessAt) > 2*(pause+took) {
		b.fruitless = 0
	}
	if b.fruitlessAt = now; b.fruitless < patience {
		return 0
	}
	return pause
}

func doubled(first time.Duration, times int, most time.Duration) time.Duration {
	return min(first<<min(times, 16), most)
}
