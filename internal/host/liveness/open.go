package liveness

import (
	"cmp"
	"context"
	"errors"

	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/model"
)

// ErrUnreachable reports a namespace that lives on only for the sockets that it has.
var ErrUnreachable = errors.New("no mount or process leads to its network namespace")

// Open returns a namespace even if it has lost its path. Its Path then leads through
// this process's descriptor, and serves other programs until Close. Open may walk
// /proc, so it is not for use under the host lock.
func Open(ctx context.Context, s model.Sandbox) (*sandbox.Netns, error) {
	type result struct {
		netns *sandbox.Netns
		err   error
	}
	r, err := unlessDone(ctx, func() result {
		netns, err := find(ctx, s)
		return result{netns, err}
	})
	return r.netns, cmp.Or(err, r.err)
}

func find(ctx context.Context, s model.Sandbox) (found *sandbox.Netns, err error) {
	if netns := sandbox.Reopen(s, ""); netns != nil {
		return netns, nil
	}
	if OfLinks(s, nil) == Gone {
		return nil, errors.New("its network namespace is gone")
	}
	walkErr := walk(ctx, Everything, func(netns *sandbox.Netns) (more bool) {
		// A scan's User may lack either the NSID or the cookie.
		otherID := s.NSID != model.NoNSID && netns.NSID != s.NSID
		otherCookie := s.Cookie != 0 && netns.Cookie != s.Cookie
		if otherID || otherCookie {
			return true
		}
		found, err = netns.Clone()
		return false
	})
	if found != nil {
		return found, nil
	}
	return nil, cmp.Or(err, walkErr, context.Cause(ctx), ErrUnreachable)
}
