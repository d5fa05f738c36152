package chain

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"slices"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"

	"nomad-bridge-cni/pkg/result"
)

// grace is the time that each cleanup step gets after its context has ended,
// so that one hung plugin does not keep the others from running.
const grace = 2 * time.Second

// Runner holds what the steps of one attachment have in common.
type Runner struct {
	ContainerID string
	Netns       string
	// Path lists the directories that hold plugins.
	Path []string
	// Version is the specification version to speak. A plugin that rejects it
	// is called again in the nearest version that it supports.
	Version string
	// Env is the plugins' environment, before the CNI variables are set.
	Env []string
	// Stderr receives the plugins' standard error. It may be nil.
	Stderr io.Writer
	// Tag, if set, marks the plugins and all their descendants for Reap.
	Tag string
	// AsRuntime lets the running program be one of the plugins, which Find would
	// pass over. It is for a caller that is not itself serving a CNI call.
	AsRuntime bool
	// BeforeAdd, if set, runs before each step's ADD. An error fails the step.
	BeforeAdd func(Step) error

	early *early
}

// Error is a failed ADD or DEL.
type Error struct {
	Err error
	// Left lists the steps whose DEL failed and should be tried again.
	Left []Step
}

func (e *Error) Error() string { return e.Err.Error() }
func (e *Error) Unwrap() error { return e.Err }

// Add runs the steps in order, starting from prev, which may be nil, and
// returns their merged result. If one fails, it and all before it get a DEL,
// even when ctx has ended, and the error is an *Error.
//
// That DEL removes an interface whoever made it, so check first that the
// steps' interface names are free.
func (r *Runner) Add(ctx context.Context, steps []Step, prev *current.Result) (*current.Result, error) {
	for i, step := range steps {
		next, err := r.add(ctx, step, prev)
		if err != nil {
			// A plugin that cannot ADD often cannot DEL either. Keeping it in
			// Left would only repeat the failure on every later call.
			_ = r.del(ctx, step, prev)
			failure := &Error{Err: err}
			undoErr := r.Del(ctx, steps[:i], prev)
			if undo, ok := errors.AsType[*Error](undoErr); ok {
				failure.Err = errors.Join(err, undo.Err)
				failure.Left = undo.Left
			}
			return nil, failure
		}
		prev = result.Merge(prev, next, step.IfName, r.Netns)
	}
	return prev, nil
}

func (r *Runner) add(ctx context.Context, step Step, prev *current.Result) (*current.Result, error) {
	if r.BeforeAdd != nil {
		if err := r.BeforeAdd(step); err != nil {
			return nil, err
		}
	}
	if step.Fresh {
		prev = nil
	}
	out, err := r.invoke(ctx, verbAdd, step, prev)
	if err != nil {
		return nil, err
	}
	next, err := result.Decode(out)
	if err != nil {
		return nil, stepError(verbAdd, step, types.NewError(types.ErrDecodingFailure, err.Error(), ""))
	}
	return next, nil
}

// Del runs every step's DEL in reverse order, whatever fails and even when ctx
// has ended. prev is the result of Add, or nil. Any error is an *Error.
func (r *Runner) Del(ctx context.Context, steps []Step, prev *current.Result) error {
	failure := &Error{}
	for _, step := range slices.Backward(steps) {
		if err := r.del(ctx, step, prev); err != nil {
			failure.Err = errors.Join(failure.Err, err)
			failure.Left = slices.Insert(failure.Left, 0, step)
		}
	}
	if failure.Err == nil {
		return nil
	}
	return failure
}

func (r *Runner) del(ctx context.Context, step Step, prev *current.Result) error {
	deadline, bounded := ctx.Deadline()
	if ctx.Err() != nil || (bounded && time.Until(deadline) < grace) {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(context.WithoutCancel(ctx), grace)
		defer cancel()
	}
	_, err := r.invoke(ctx, verbDel, step, prev)
	return err
}

// Check sends CHECK to every step that knows it, and joins the errors.
func (r *Runner) Check(ctx context.Context, steps []Step, prev *current.Result) error {
	return r.each(ctx, verbCheck, steps, prev)
}

// Status sends STATUS to every step that knows it, and joins the errors.
func (r *Runner) Status(ctx context.Context, steps []Step) error {
	return r.each(ctx, verbStatus, steps, nil)
}

// GC sends GC to every step that knows it, and joins the errors. Plugins free
// whatever is not in valid, so an empty list frees everything.
func (r *Runner) GC(ctx context.Context, steps []Step, valid []types.GCAttachment) error {
	list, err := json.Marshal(append([]types.GCAttachment{}, valid...))
	if err != nil {
		return err
	}
	steps = slices.Clone(steps)
	for i := range steps {
		// The second key is the name that early implementations read.
		steps[i].Config, err = withKeys(steps[i].Config, map[string]json.RawMessage{
			"cni.dev/valid-attachments": list,
			"cni.dev/attachments":       list,
		})
		if err != nil {
			return stepError(verbGC, steps[i], err)
		}
	}
	return r.each(ctx, verbGC, steps, nil)
}

func (r *Runner) each(ctx context.Context, v verb, steps []Step, prev *current.Result) error {
	var errs []error
	for _, step := range steps {
		_, err := r.invoke(ctx, v, step, prev)
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}
