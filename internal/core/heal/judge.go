package heal

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/docker"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/model"
)

// This file gives Nomad's Docker allocations their network back after a restart
// of dockerd. That puts each in a new, empty namespace, and Nomad calls no plugin.
//
// It repeats the runtime's own ADD, through every plugin of the conflist, so that the
// drop-in's steps and the plugins that follow ours do their part as well.

// fate is what has become of an attachment's namespace.
type fate int

const (
	// unconcerned means that the namespace is in place, or that no other will follow it.
	unconcerned fate = iota
	// awaited means that Docker may yet bring the allocation back.
	awaited
	// replaced means that it has.
	replaced
)

// Judge asks Docker about attachments, but only about those that may need it.
type Judge struct {
	socket docker.Socket
	// guessed means that the socket may be another daemon's than Nomad's.
	guessed bool
	// runs guards the socket: a connection would start a daemon that the operator has
	// stopped, if systemd activates it by that.
	runs func() bool
	// failure is why the daemon has not answered. The rest would wait for it in vain.
	failure error
}

// NewJudge returns one for a single pass over the ledger.
func NewJudge(h *reconcile.Host) *Judge {
	return &Judge{socket: h.Docker, guessed: h.DockerIsGuessed, runs: sync.OnceValue(liveness.DockerdRuns)}
}

// Suspect reports whether an attachment is a Docker allocation's, and has lost the path
// of its namespace without a DEL.
func Suspect(rec *model.Attachment) bool {
	if !model.IsAllocation(rec.ContainerID) || !docker.IsNetns(rec.Sandbox.Path) {
		return false
	}
	netns := sandbox.Reopen(rec.Sandbox, "")
	netns.Close()
	return netns == nil && docker.HasCachedAdd(rec)
}

// Needs reports whether a dead attachment's record and addresses must be kept.
func (j *Judge) Needs(ctx context.Context, rec *model.Attachment) bool {
	f, _ := j.fateOf(ctx, rec)
	return f != unconcerned
}

// fateOf returns the path of the new namespace, if there is one. In doubt it is awaited.
func (j *Judge) fateOf(ctx context.Context, rec *model.Attachment) (f fate, path string) {
	if !Suspect(rec) {
		return unconcerned, ""
	}
	if j.failure != nil || !j.runs() {
		return awaited, ""
	}
	path, err := j.socket.Netns(ctx, rec.ContainerID)
	switch {
	case errors.Is(err, docker.ErrNoContainer) && j.guessed:
		return awaited, ""
	case errors.Is(err, docker.ErrNoContainer):
		return unconcerned, ""
	case err != nil:
		j.failure = fmt.Errorf("ask Docker for the namespace of %s: %w; if its socket is elsewhere, give --docker-socket", rec, err)
		return awaited, ""
	case path == "":
		return awaited, ""
	}
	return replaced, path
}

// currentRecord returns an attachment's record, or nil. Where an earlier try did not finish, its
// copy stands for that, unless the runtime has made an ADD of its own since.
func currentRecord(store ledger.Store, key model.Key) *model.Attachment {
	rec, _ := store.Get(ledger.Ready, key)
	if copied, _ := store.Get(ledger.Reattaching, key); copied != nil && (rec == nil || rec.Order == copied.Order) {
		return copied
	}
	return rec
}

// suspects returns the attachments that may be cut off, oldest first, as their ADDs came.
func suspects(store ledger.Store, recorded []*model.Attachment) (all []*model.Attachment, err error) {
	keys, err := store.Keys(ledger.Reattaching)
	for _, rec := range recorded {
		if (rec.Phase == model.Attached || rec.Phase == model.Dead) && Suspect(rec) && !slices.Contains(keys, rec.Key()) {
			keys = append(keys, rec.Key())
		}
	}
	for _, key := range keys {
		if rec := currentRecord(store, key); rec != nil {
			all = append(all, rec)
		}
	}
	slices.SortFunc(all, func(a, b *model.Attachment) int { return cmp.Compare(a.Order, b.Order) })
	return all, err
}

// dueForReattachment returns what All would mend. It changes nothing.
func dueForReattachment(ctx context.Context, h *reconcile.Host, recorded []*model.Attachment) (drift []model.Drift, err error) {
	all, err := suspects(h.Store, recorded)
	judge := NewJudge(h)
	for _, rec := range all {
		if f, _ := judge.fateOf(ctx, rec); f == replaced {
			drift = append(drift, driftOf(rec))
		}
	}
	return drift, errors.Join(err, judge.failure)
}

func driftOf(rec *model.Attachment) model.Drift {
	return model.Drift{Kind: model.NamespaceDrift, What: rec.String() + " has a new, empty namespace from Docker"}
}
