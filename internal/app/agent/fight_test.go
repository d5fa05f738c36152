package agent

import (
	"fmt"
	"log/slog"
	"testing"
	"time"

	"nomad-bridge-cni/internal/model"
)

func TestBackoff(t *testing.T) {
	var b backoff
	now := time.Now()
	// pauses has something break after each repair, which waits for the last pause to end.
	pauses := func(times int, after time.Duration, what func(int) string) string {
		var all []time.Duration
		for i := range times {
			noticed := now.Add(after)
			if now = noticed; i > 0 {
				now = now.Add(all[i-1])
			}
			all = append(all, b.afterMending([]model.Drift{{What: what(i)}}, noticed, now))
		}
		return fmt.Sprint(all)
	}
	same := func(int) string { return "forwarding" }
	for _, c := range [][3]string{
		{"different things", pauses(7, time.Millisecond, func(i int) string { return fmt.Sprint(i) }), "[0s 0s 0s 0s 0s 0s 0s]"},
		{"a fight", pauses(12, time.Second, same), "[0s 0s 0s 0s 0s 1s 2s 4s 8s 16s 30s 30s]"},
		{"the same, now and then", pauses(7, time.Minute, same), "[0s 0s 0s 0s 0s 0s 0s]"},
	} {
		if c[1] != c[2] {
			t.Errorf("%s: got %s, want %s", c[0], c[1], c[2])
		}
	}

	var idle []time.Duration
	for _, gap := range []int{0, 20, 20, 20, 20, 20, 110, 60_000} {
		now = now.Add(time.Duration(gap) * time.Millisecond)
		idle = append(idle, b.afterNothing(10*time.Millisecond, now))
	}
	if got, want := fmt.Sprint(idle), "[0s 0s 0s 0s 0s 90ms 90ms 0s]"; got != want {
		t.Errorf("repairs that find nothing: got %s, want %s", got, want)
	}
}

// A fight over a sysctl leads to long pauses, and a flush must not wait for the end of one.
func TestLostRulesWaitOnlyBriefly(t *testing.T) {
	for _, overRules := range []bool{false, true} {
		h := &healer{agent: &agent{log: slog.New(slog.DiscardHandler), metrics: &exporter{}}}
		for range 4 * patience {
			// A start in the future makes the repair take no time, however slow the test is.
			h.pause(repair{start: time.Now().Add(time.Hour), noticed: h.backoff.mendedAt, forRules: overRules, drift: []model.Drift{{What: "it"}}})
		}
		want := longestPause
		if overRules {
			want = time.Second
		}
		if got := h.pauseEnd().Sub(h.backoff.mendedAt); got != want {
			t.Errorf("a fight over rules: %t; the pause is %s, want %s", overRules, got, want)
		}
		h.pending.tablesChanged = true
		if got := h.pauseEnd().Sub(h.backoff.mendedAt); got != time.Second {
			t.Errorf("a fight over rules: %t; a flush waits for %s", overRules, got)
		}
	}
}

func TestHungWorkIsUnhealthy(t *testing.T) {
	var h health
	defer h.begin("sweep", time.Minute)()
	end := h.begin("repair", -time.Hour)
	if got := fmt.Sprint(h.hung()); got != "the repair hangs" {
		t.Errorf("got %s", got)
	}
	if end(); h.err() != nil {
		t.Errorf("after it has ended: %v", h.err())
	}
}
