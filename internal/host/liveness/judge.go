package liveness

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"nomad-bridge-cni/internal/host/docker"
	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/model"
)

// Proof says that a recorded attachment may be removed without its DEL, and its addresses freed.
// Only this package can make one. The zero value proves nothing.
type Proof struct{ rec *model.Attachment }

// Record returns the attachment as it was judged, or nil for the zero Proof.
func (p Proof) Record() *model.Attachment { return p.rec }

// EndedByRuntime is the proof for an attachment that the runtime itself has given up: it is
// missing from the list of a CNI GC, or Nomad says that its allocation has stopped. The runtime
// decides that, so it holds even while the namespace exists.
func EndedByRuntime(rec *model.Attachment) Proof { return Proof{rec} }

// The reasons for which ProveGone makes no proof.
var (
	ErrMayRun    = errors.New("it may still be running")
	ErrMayReturn = errors.New("it has lost its network namespace, but Docker may give it a new one")
)

// Judge decides whether recorded containers are gone for good. The kernel alone cannot tell,
// because a restart of dockerd gives each of Nomad's Docker allocations a new namespace, in which
// it needs its old addresses.
//
// A Judge serves one pass over the ledger, and is not safe for concurrent use.
type Judge struct {
	socket docker.Socket
	// guessed means that the socket may belong to another daemon than Nomad's.
	guessed bool
	// dockerdRuns is asked before the socket is used. If systemd activates the daemon by its
	// socket, a connection would start one that the operator has stopped.
	dockerdRuns func() bool
	// failure is why the daemon has not answered. Further questions would wait for it in vain.
	failure error
}

// NewJudge returns a Judge that asks the daemon at socket. If the socket is only guessed, a
// container that the daemon does not know may still live on another.
func NewJudge(socket docker.Socket, guessed bool) *Judge {
	return &Judge{socket: socket, guessed: guessed, dockerdRuns: sync.OnceValue(DockerdRuns)}
}

// Err returns why Docker could not be asked, if so.
func (j *Judge) Err() error { return j.failure }

// ProveGone returns a proof if rec's links are gone, no other link of its namespace has its
// addresses, and Docker will not bring it back. Otherwise it returns ErrMayRun or ErrMayReturn.
// It may walk /proc, so it is not for use under the host lock.
func (j *Judge) ProveGone(ctx context.Context, rec *model.Attachment) (Proof, error) {
	if Of(rec) != Gone || ofAddrs(rec) != Gone {
		return Proof{}, ErrMayRun
	}
	if fate, _ := j.FateOf(ctx, rec); fate != Final {
		return Proof{}, ErrMayReturn
	}
	return Proof{rec}, nil
}

// Fate says whether another namespace follows the one in an attachment's record.
type Fate int

const (
	// Awaited means that Docker may yet make a new namespace. It is the answer in doubt.
	Awaited Fate = iota
	// Replaced means that Docker has made one.
	Replaced
	// Final means that the recorded namespace is in place, or that no other will follow it.
	Final
)

// FateOf asks Docker about rec, if MayBeCutOff says that it is concerned. The Replacement is
// set only with the fate Replaced.
func (j *Judge) FateOf(ctx context.Context, rec *model.Attachment) (Fate, *Replacement) {
	if !MayBeCutOff(rec) {
		return Final, nil
	}
	if j.failure != nil || !j.dockerdRuns() {
		return Awaited, nil
	}
	path, err := j.socket.Netns(ctx, rec.ContainerID)
	switch {
	case errors.Is(err, docker.ErrNoContainer) && j.guessed:
		return Awaited, nil
	case errors.Is(err, docker.ErrNoContainer):
		return Final, nil
	case err != nil:
		j.failure = fmt.Errorf("ask Docker for the namespace of %s: %w; if its socket is elsewhere, give --docker-socket", rec, err)
		return Awaited, nil
	case path == "":
		return Awaited, nil
	}
	return Replaced, &Replacement{Path: path, rec: rec}
}

// MayBeCutOff reports whether an attachment is a Docker allocation's, and has lost the path of
// its namespace without a DEL. It does not ask Docker.
func MayBeCutOff(rec *model.Attachment) bool {
	if !model.IsAllocation(rec.ContainerID) || !docker.IsNetns(rec.Sandbox.Path) {
		return false
	}
	netns := sandbox.Reopen(rec.Sandbox, "")
	defer netns.Close()
	return netns == nil && docker.HasCachedAdd(rec)
}

// Replacement is the new namespace that Docker has made for an allocation.
type Replacement struct {
	Path string
	rec  *model.Attachment
}

// ProveOldUnused returns a proof that nothing can use the old namespace any more, so that the
// allocation may take its addresses along to the new one. The old one need not be gone: sockets
// that are closing keep a namespace, and its addresses, for minutes.
func (r *Replacement) ProveOldUnused(ctx context.Context) (Proof, error) {
	old, err := Open(ctx, r.rec.Sandbox)
	old.Close()
	if errors.Is(err, ErrUnreachable) || Of(r.rec) == Gone {
		return Proof{r.rec}, nil
	}
	return Proof{}, errors.Join(errors.New("its old namespace may still be in use"), err)
}
