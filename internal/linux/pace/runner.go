package pace

import (
	"context"
	"time"
)

// Runner runs one piece of work again and again, with a bounded frequency.
type Runner struct {
	// Wake asks for a run. With a capacity of 1 and senders that never block, all requests
	// that arrive during a run or a pause share the next run, and none is lost. It may be nil.
	Wake <-chan struct{}
	// Settle is the time from a request to its run, in which related requests can arrive.
	Settle time.Duration
	// Period is the longest time from the end of one run to the next. Zero means no limit.
	Period time.Duration
}

// Next bounds the time of the next run. The zero value leaves that to the Runner.
type Next struct {
	// NotBefore holds the run back, whatever asks for it.
	NotBefore time.Time
	// Due asks for a run at that time, unless one has started by then.
	Due time.Time
}

// Work is one run. woken says that it serves a request on Wake.
type Work func(woken bool) Next

// Run does the work at once, and then whenever it is asked for or due, until ctx ends.
func (r Runner) Run(ctx context.Context, work Work) {
	woken := false
	for ctx.Err() == nil {
		next := work(woken)
		due := r.due(next)
		Sleep(ctx, time.Until(next.NotBefore))
		woken = r.await(ctx, due)
		if woken {
			Sleep(ctx, r.Settle)
			r.takeRequest() // the coming run serves what has arrived meanwhile
		}
	}
}

// due returns when to run without a request, or zero for never.
func (r Runner) due(next Next) time.Time {
	if r.Period == 0 {
		return next.Due
	}
	periodic := time.Now().Add(r.Period)
	if next.Due.IsZero() || periodic.Before(next.Due) {
		return periodic
	}
	return next.Due
}

// await returns true at a request, and false when due has come or ctx has ended.
func (r Runner) await(ctx context.Context, due time.Time) (woken bool) {
	if r.takeRequest() {
		return true
	}
	var timeout <-chan time.Time
	if !due.IsZero() {
		timeout = time.After(time.Until(due))
	}
	select {
	case <-r.Wake:
		return true
	case <-timeout:
	case <-ctx.Done():
	}
	return false
}

func (r Runner) takeRequest() (taken bool) {
	select {
	case <-r.Wake:
		return true
	default:
		return false
	}
}

// Wake asks for a run on a channel of capacity 1, and never blocks.
func Wake(requests chan<- struct{}) {
	select {
	case requests <- struct{}{}:
	default: // a run has been asked for already
	}
}
