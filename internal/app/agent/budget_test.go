package agent

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestBudget(t *testing.T) {
	for cost, rest := range map[time.Duration]time.Duration{10 * time.Millisecond: 20 * time.Second, 8 * time.Second: time.Hour} {
		synctest.Test(t, func(t *testing.T) {
			const activity = 7
			var b budget
			if !b.Due(0) {
				t.Error("work that has never run is not due")
			}
			b.Spend(activity, func() { time.Sleep(time.Minute) })
			b.cost = cost // the processor's clock is not synthetic
			if !b.Due(activity + 1) {
				t.Errorf("cost %s: not due after something has happened", cost)
			}
			time.Sleep(rest - time.Millisecond)
			if b.Due(activity) {
				t.Errorf("cost %s: due before a rest of %s", cost, rest)
			}
			time.Sleep(time.Millisecond)
			if !b.Due(activity) {
				t.Errorf("cost %s: not due after a rest of %s", cost, rest)
			}
		})
	}
}
