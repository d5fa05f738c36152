package agent

import (
	"time"

	"golang.org/x/sys/unix"
)

// effort spaces out work whose cost grows with the number of containers, for as long as
// nothing happens on the host. The zero value is due.
type effort struct {
	// activity is as it was before the work.
	activity uint64
	ended    time.Time
	cost     time.Duration
}

// measure runs work, and notes what it has cost the processor.
func measure(activity uint64, work func()) effort {
	before := processorTime()
	work()
	return effort{activity, time.Now(), processorTime() - before}
}

// due gives the work 0.05% of a core on a quiet host, or a turn every hour.
func (p effort) due(activity uint64) bool { return activity != p.activity || p.rested(2000) }

// rested reports whether the work has paused for so many times its cost, or an hour.
func (p effort) rested(times int) bool {
	return time.Since(p.ended) >= min(time.Duration(times)*p.cost, time.Hour)
}

// processorTime includes that of the programs that the agent has run.
func processorTime() (total time.Duration) {
	for _, who := range []int{unix.RUSAGE_SELF, unix.RUSAGE_CHILDREN} {
		var usage unix.Rusage
		_ = unix.Getrusage(who, &usage) // it cannot fail for these
		total += time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	return total
}
