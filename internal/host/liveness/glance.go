package liveness

import (
	"context"
	"net/netip"

	"nomad-bridge-cni/internal/host/sandbox"
)

// Glance is a quick look at some namespaces. It can show that an address is in use, but never that
// it is not. It is not safe for concurrent use.
type Glance struct{ scan *Scan }

// GlanceAtNamed looks at the entries of /run/netns and /run/docker/netns, other than the paths in skip.
func GlanceAtNamed(ctx context.Context, skip map[string]bool) Glance {
	scan, err := unlessDone(ctx, func() *Scan {
		s := newScan(Named)
		w := &walker{skip: skip, seen: map[string]bool{}}
		w.visit = func(netns *sandbox.Netns) (more bool) {
			_ = s.enter(netns) // A glance proves nothing by what it does not see.
			return true
		}
		w.named(ctx)
		return s
	})
	if err != nil {
		return Glance{&Scan{}}
	}
	return Glance{scan}
}

// Users returns the links that were seen to have addr.
func (g Glance) Users(addr netip.Addr) []User { return g.scan.Users(addr) }
