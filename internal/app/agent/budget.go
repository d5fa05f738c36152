package agent

import (
	"time"

	"golang.org/x/sys/unix"
)

const (
	// quietRest gives work 0.05% of a core while nothing happens.
	quietRest = 2000
	// longestRest gives even the costliest work a turn every hour.
	longestRest = time.Hour
)

// budget spaces out work whose cost grows with the host, for as long as nothing happens there.
// The caller tells that by an activity: a number that changes when something does. The zero
// value is due.
type budget struct {
	// activity is as it was before the latest run.
	activity uint64
	ended    time.Time
	cost     time.Duration
}

// Spend runs work, and notes the processor time that the whole process has used meanwhile.
func (b *budget) Spend(activity uint64, work func()) {
	before := processorTime()
	work()
	*b = budget{activity: activity, ended: time.Now(), cost: processorTime() - before}
}

// Due reports whether something has happened since the latest run, or that is long enough ago.
func (b *budget) Due(activity uint64) bool { return activity != b.activity || b.Rested(quietRest) }

// Rested reports whether the work has paused for so many times its cost, or for an hour.
func (b *budget) Rested(times int) bool {
	return time.Since(b.ended) >= min(time.Duration(times)*b.cost, longestRest)
}

// Reset makes the work due.
func (b *budget) Reset() { *b = budget{} }

// processorTime includes that of the programs that the process has run.
func processorTime() (total time.Duration) {
	for _, who := range []int{unix.RUSAGE_SELF, unix.RUSAGE_CHILDREN} {
		var usage unix.Rusage
		_ = unix.Getrusage(who, &usage) // it cannot fail for these
		total += time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	return total
}
