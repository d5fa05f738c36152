package clusteripam

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"

	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/pkg/lock"
)

// A node's marker is a variable that it writes after each of its changes to the pool, and that nobody
// else writes. A restore that undoes one of those changes undoes that write too. So one read tells
// whether the store still has all that the node has written, however many leases that is.
//
// The blocks' own indexes cannot tell, since another node's next write raises them again.

// marker is the content of the variable, which is only for people to read.
type marker struct {
	Node string `json:"node"`
}

// markerNote is what the journal knows of the marker. Losing it costs one review.
type markerNote struct {
	ID string `json:"id"`
	// InStep says that the store agrees with the journal for as long as the marker is at Index.
	InStep bool   `json:"inStep"`
	Index  uint64 `json:"index"`
}

func (j Journal) markerPath() string { return filepath.Join(string(j), "marker") }

// markerNote returns the zero value if the note is missing or damaged.
func (j Journal) markerNote() (note markerNote) {
	data, err := os.ReadFile(j.markerPath())
	if err != nil || json.Unmarshal(data, &note) != nil {
		return markerNote{}
	}
	return note
}

// editMarkerNote changes the note under a lock. It stores the change even if edit fails.
func (j Journal) editMarkerNote(ctx context.Context, edit func(*markerNote) error) error {
	held, err := lock.Acquire(ctx, j.markerPath()+".lock")
	if err != nil {
		return err
	}
	defer held.Remove()
	note := j.markerNote()
	if note.ID == "" {
		note.ID = rand.Text()
	}
	editErr := edit(&note)
	data, err := json.Marshal(note)
	if err == nil {
		err = files.Locked{Suffix: ".new"}.Write(j.markerPath(), data)
	}
	return errors.Join(editErr, cnierr.IO.Wrap(err))
}

// markerOf returns the path of the variable. The host's name is part of it, because machines that are
// made from one disk image may have the same note.
func (n *Network) markerOf(note markerNote) string {
	hostname, _ := os.Hostname()
	return n.MarkerPath(hostname + "/" + note.ID)
}

// markerState is the outcome of one read of the marker.
type markerState struct {
	index uint64
	// inStep says that the store has lost nothing that this node has written.
	inStep bool
}

// readMarker compares the marker in a store with the journal's note.
func (n *Network) readMarker(ctx context.Context, read func(context.Context, string) (nomad.Variable, error)) (markerState, error) {
	note := n.Config.Journal.markerNote()
	v, err := read(ctx, n.markerOf(note))
	return markerState{index: v.Index, inStep: note.InStep && v.Index == note.Index}, err
}

// checkMarker is readMarker for a node that is about to write. Nomad keeps variables in any namespace,
// whether that exists or not. So a node that finds no marker first makes sure of the namespace.
func (n *Network) checkMarker(ctx context.Context) (markerState, error) {
	state, err := n.readMarker(ctx, n.Nomad.Read)
	if err == nil && state.index == 0 {
		err = n.Nomad.CheckNamespace(ctx)
	}
	return state, err
}

// review makes the store agree with the journal. It takes the state of the marker from before that.
// After an error the node is not in step, so the next call tries again.
func (n *Network) review(ctx context.Context, before markerState) (changes []string, err error) {
	changes, err = n.Review(ctx)
	noteErr := n.Config.Journal.editMarkerNote(ctx, func(note *markerNote) error {
		note.InStep = err == nil
		note.Index = before.index
		return nil
	})
	return changes, errors.Join(err, noteErr)
}

// renewMarker must follow the node's changes to the pool. If it fails, the next call reviews them.
func (n *Network) renewMarker(ctx context.Context) error {
	// A call that has run out of time must still note that.
	lockCtx, cancel := context.WithTimeout(context.WithoutCancel(ctx), briefDelTime)
	defer cancel()
	if ctx.Err() == nil {
		lockCtx = ctx
	}
	return n.Config.Journal.editMarkerNote(lockCtx, func(note *markerNote) (err error) {
		if !note.InStep {
			return nil
		}
		hostname, _ := os.Hostname()
		note.Index, err = nomad.Replace(ctx, n.Cluster, n.markerOf(*note), marker{Node: hostname}, note.Index)
		note.InStep = err == nil
		return err
	})
}

// catchUp comes before a call's changes to the pool, and reviews the node's claims if the store has
// lost any write. It leaves most of the time to the call, and fails only if the call cannot go on.
func (n *Network) catchUp(ctx context.Context) error {
	state, err := n.checkMarker(ctx)
	if err != nil || state.inStep {
		return err
	}
	ctx, cancel := thirdOf(ctx)
	defer cancel()
	changes, err := n.review(ctx, state)
	n.logChanges(changes)
	tolerate(n.Log, "cannot write all of this node's leases back", err)
	return nil
}

// caughtUp runs work that changes the pool, between catchUp and the renewal of the marker.
func (n *Network) caughtUp(ctx context.Context, work func() error) error {
	if err := n.catchUp(ctx); err != nil {
		return err
	}
	err := work()
	tolerate(n.Log, "the next call will review this node's leases", n.renewMarker(ctx))
	return err
}

// reviewAll reviews the node's claims whatever the marker says, runs work, and renews the marker.
func (n *Network) reviewAll(ctx context.Context, work func() error) (changes []string, err error) {
	state, err := n.checkMarker(ctx)
	if err != nil {
		return nil, err
	}
	changes, reviewErr := n.review(ctx, state)
	workErr := work()
	return changes, errors.Join(reviewErr, workErr, n.renewMarker(ctx))
}

func (n *Network) logChanges(changes []string) {
	for _, change := range changes {
		n.Log.Warn("Nomad's variables were out of date", "network", n.Network, "change", change)
	}
}
