package serve

import (
	"context"
	"reflect"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/feature/services"
	"nomad-bridge-cni/internal/linux/pace"
)

// task runs until ctx ends. An error before that ends the agent.
type task func(ctx context.Context, config services.Config) error

// whileConfigured returns the duty that runs a task for as long as some network has the key. It reads the
// configuration at each interval and at SIGHUP, and starts the task anew if that has changed.
func whileConfigured(a duty.Agent, run task) duty.Duty {
	return followConfig(a, run, func(context.Context) {})
}

// followConfig is whileConfigured, and also calls otherwise each time that it finds no network with the key.
func followConfig(a duty.Agent, run task, otherwise func(context.Context)) duty.Duty {
	reloads := duty.Reloads()
	return func(ctx context.Context) error {
		ctx, fail := context.WithCancelCause(ctx)
		defer fail(nil)
		var current *services.Config
		stop := func() {}
		pace.Runner{Wake: reloads, Period: a.Interval}.Run(ctx, func(bool) pace.Next {
			next, known := readConfig(a)
			if known && !reflect.DeepEqual(next, current) {
				stop()
				current = next
				if next != nil {
					stop = start(ctx, run, *next, fail)
				}
			}
			if known && next == nil {
				otherwise(ctx)
			}
			return pace.Next{}
		})
		stop()
		return context.Cause(ctx)
	}
}

// readConfig returns nil if no network has the key. It cannot know that while a file is faulty.
func readConfig(a duty.Agent) (config *services.Config, known bool) {
	where := a.Locate()
	files, err := where.Conflists()
	if err != nil {
		return nil, false
	}
	config, faults := services.FindConfig(files, where)
	return config, config != nil || len(faults) == 0
}

// start runs a task in the background. stop waits for its end, and may be called again.
func start(ctx context.Context, run task, config services.Config, fail context.CancelCauseFunc) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	done := make(chan struct{})
	go func() {
		defer close(done)
		if err := run(ctx, config); err != nil && ctx.Err() == nil {
			fail(err)
		}
	}()
	return func() {
		cancel()
		<-done
	}
}
