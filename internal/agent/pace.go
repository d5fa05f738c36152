package agent

import (
	"time"

	"golang.org/x/sys/unix"
)

// pace spaces out work whose cost grows with the number of containers, for as long as
// nothing happens on the host. The zero value is due.
type pace struct {
	// activity is as it was before the work.
	activity uint64
	next     time.Time
}

// measure runs work, and returns the pace at which that takes a thousandth of a core.
func measure(activity uint64, work func()) pace {
	const share, longest = 1000, 15 * time.Minute
	before := processorTime()
	work()
	return pace{activity, time.Now().Add(min(share*(processorTime()-before), longest))}
}

func (p pace) due(activity uint64) bool { return activity != p.activity || !time.Now().Before(p.next) }

// processorTime includes that of the programs that the agent has run.
func processorTime() (total time.Duration) {
	for _, who := range []int{unix.RUSAGE_SELF, unix.RUSAGE_CHILDREN} {
		var usage unix.Rusage
		_ = unix.Getrusage(who, &usage) // it cannot fail for these
		total += time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	return total
}
