package chain

import (
	"context"
	"errors"
	"io"
	"os"
	"slices"
)

// errUnused ends a plugin that never began, and so has no descendants to reap.
var errUnused = errors.New("not needed")

// early is a plugin that has been started and waits for its configuration.
type early struct {
	pluginType string
	env        []string
	stdin      *io.PipeWriter
	cancel     context.CancelCauseFunc
	done       chan struct{}
	out        []byte
	err        error
}

// Prestart starts the process for a step's ADD ahead of time, so that loading it
// overlaps with the caller's own preparations. The step's Config is not used: the
// plugin waits for it, and so does nothing, until Add reaches a step of the same
// Type, IfName and Args. Call discard when Add has returned or will not be called.
//
// A script is not started early, since it may act before it reads.
func (r *Runner) Prestart(step Step) (discard func()) {
	if path, err := r.program(step); err != nil || !compiled(path) {
		return func() {}
	}
	ctx, cancel := context.WithCancelCause(context.Background())
	reader, writer := io.Pipe()
	e := &early{pluginType: step.Type, env: r.environment(verbAdd, step), stdin: writer, cancel: cancel, done: make(chan struct{})}
	runner := *r
	go func() {
		defer close(e.done)
		e.out, e.err = runner.execute(ctx, verbAdd, step, reader)
		_ = reader.Close() // frees a write that nobody will read
	}()
	r.early = e
	return func() {
		if r.early == e {
			r.early = nil
			e.abort()
		}
	}
}

func compiled(path string) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	var magic [4]byte
	_, err = io.ReadFull(file, magic[:])
	return err == nil && string(magic[:]) == "\x7fELF"
}

// claim returns the early process if it is the one for this call, or nil.
func (r *Runner) claim(v verb, step Step) *early {
	e := r.early
	if e == nil || e.pluginType != step.Type || !slices.Equal(e.env, r.environment(v, step)) {
		return nil
	}
	r.early = nil
	return e
}

// finish gives the plugin its configuration and waits for its end.
func (e *early) finish(ctx context.Context, config []byte) ([]byte, error) {
	if ctx.Err() != nil {
		e.abort() // what it makes of an empty input, if it is quicker than the kill, is no answer
		return nil, unfinished(ctx)
	}
	defer context.AfterFunc(ctx, func() { e.cancel(context.Cause(ctx)) })()
	_, _ = e.stdin.Write(config) // if the plugin has died, e.err says how
	_ = e.stdin.Close()
	<-e.done
	return e.out, e.err
}

// abort ends a plugin that has had no configuration.
func (e *early) abort() {
	e.cancel(errUnused)
	_ = e.stdin.Close()
	<-e.done
}
