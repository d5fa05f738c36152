package driver

import (
	"context"
	"errors"

	current "github.com/containernetworking/cni/pkg/types/100"

	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/model"
)

// Driver does the part of an attachment that its record's Steps and Builtin
// interfaces describe. It is called with the attachment's lock, and never with the
// host lock.
type Driver interface {
	// Add makes the interfaces. prev is the result of earlier plugins, or nil. If it
	// fails, it leaves in rec.Steps what remains to be undone.
	Add(ctx context.Context, rec *model.Attachment, netns *sandbox.Netns, prev *current.Result) (*current.Result, error)
	// Del goes on past errors, and leaves in rec.Steps what has failed. With no
	// path to the namespace it frees the addresses and leaves the links.
	Del(ctx context.Context, rec *model.Attachment, netns string) error
	// Check looks at the work that the record does not describe.
	Check(ctx context.Context, rec *model.Attachment, netns string) error
	// HasRules reports whether there are rules that only Restore can write again.
	HasRules(rec *model.Attachment) bool
	Restore(ctx context.Context, rec *model.Attachment) error
}

// The failures of Add that a caller can do something about.
var (
	ErrPoolFull     = ipam.ErrFull
	ErrNotAvailable = ipam.ErrUnavailable
	ErrNoBridge     = errors.New("the bridge has just been deleted")
)
