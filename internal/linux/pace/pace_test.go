package pace

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

const ms = time.Millisecond

func TestRunner(t *testing.T) {
	pause := func(d time.Duration) func() Next {
		return func() Next { return Next{NotBefore: time.Now().Add(d)} }
	}
	dueIn := func(d time.Duration) func() Next {
		return func() Next { return Next{Due: time.Now().Add(d)} }
	}
	for name, c := range map[string]struct {
		runner   Runner
		takes    time.Duration
		next     func() Next
		requests []time.Duration
		// want has the start of each run in the first second, with a ! if it was woken.
		want string
	}{
		"left alone, it runs once":             {want: "0s"},
		"a request is served at once":          {requests: []time.Duration{100 * ms}, want: "0s 100ms!"},
		"the period counts from a run's end":   {runner: Runner{Period: 300 * ms}, takes: 100 * ms, want: "0s 400ms 800ms"},
		"a request starts the period anew":     {runner: Runner{Period: 600 * ms}, requests: []time.Duration{100 * ms}, want: "0s 100ms! 700ms"},
		"requests in the settling time merge":  {runner: Runner{Settle: 10 * ms}, requests: []time.Duration{100 * ms, 105 * ms}, want: "0s 110ms!"},
		"requests during a run get one more":   {takes: 100 * ms, requests: []time.Duration{10 * ms, 20 * ms}, want: "0s 100ms!"},
		"a pause holds requests back":          {next: pause(300 * ms), requests: []time.Duration{10 * ms, 20 * ms, 310 * ms}, want: "0s 300ms! 600ms!"},
		"a pause asks for no run":              {next: pause(300 * ms), want: "0s"},
		"a pause outlasts the period":          {runner: Runner{Period: 100 * ms}, next: pause(400 * ms), want: "0s 400ms 800ms"},
		"a pause does not lengthen the period": {runner: Runner{Period: 400 * ms}, next: pause(100 * ms), want: "0s 400ms 800ms"},
		"work falls due without a period":      {next: dueIn(400 * ms), want: "0s 400ms 800ms"},
		"work falls due before the period":     {runner: Runner{Period: 900 * ms}, next: dueIn(400 * ms), want: "0s 400ms 800ms"},
		"the period comes before what is due":  {runner: Runner{Period: 400 * ms}, next: dueIn(900 * ms), want: "0s 400ms 800ms"},
		"a request that is also due is woken": {
			runner: Runner{Period: 100 * ms}, next: pause(600 * ms), requests: []time.Duration{10 * ms}, want: "0s 600ms!",
		},
		"the end cuts a pause short": {next: pause(time.Hour), requests: []time.Duration{10 * ms}, want: "0s"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ctx, cancel := context.WithTimeout(t.Context(), time.Second)
				defer cancel()
				requests := make(chan struct{}, 1)
				for _, at := range c.requests {
					time.AfterFunc(at, func() { Wake(requests) })
				}
				c.runner.Wake = requests
				start := time.Now()
				var runs []string
				c.runner.Run(ctx, func(woken bool) Next {
					run := time.Since(start).String()
					if woken {
						run += "!"
					}
					runs = append(runs, run)
					time.Sleep(c.takes)
					if c.next == nil {
						return Next{}
					}
					return c.next()
				})
				if got := strings.Join(runs, " "); got != c.want {
					t.Errorf("ran at %s, want %s", got, c.want)
				}
				if took := time.Since(start); took != time.Second {
					t.Errorf("returned after %s, want it to return as its context ends", took)
				}
			})
		})
	}
}

func TestBackoff(t *testing.T) {
	b := Backoff{First: time.Second, Longest: 5 * time.Second}
	got := fmt.Sprint(b.Pause(0), b.Pause(1), b.Pause(2), b.Pause(3), b.Pause(1000))
	if want := "1s 2s 4s 5s 5s"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
