package agent

import (
	"slices"
	"time"

	"nomad-bridge-cni/internal/linux/pace"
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

// longestForRules bounds a pause, after a repair that took so long, while rules may be missing. Without
// them containers are closed, or their ports are. A fight over rules then costs a quarter of a core at most.
func longestForRules(took time.Duration) time.Duration { return max(time.Second, 3*took) }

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
	const remembered = 64 // after a flush there may be thousands
	again := slices.ContainsFunc(drift, func(d model.Drift) bool { return slices.Contains(b.mended, d) })
	if again && noticed.Sub(b.mendedAt) <= undoneWithin {
		b.undone++
	} else {
		b.undone = 0
	}
	b.mended = slices.Clone(drift[:min(len(drift), remembered)])
	b.mendedAt = now
	if b.undone < patience {
		return 0
	}
	return pace.Backoff{First: time.Second, Longest: longestPause}.Pause(b.undone - patience)
}

// afterNothing returns the pause after a repair that took so long and did no good. A
// program that is busy with its own rules then costs a tenth of a core at most.
func (b *backoff) afterNothing(took time.Duration, now time.Time) time.Duration {
	pause := min(9*took, longestPause)
	inARow := now.Sub(b.fruitlessAt) <= 2*(pause+took)
	if inARow {
		b.fruitless++
	} else {
		b.fruitless = 0
	}
	b.fruitlessAt = now
	if b.fruitless < patience {
		return 0
	}
	return pause
}
