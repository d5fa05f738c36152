package liveness

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"

	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// Depth says how far a scan searches for namespaces. Each includes the one before.
type Depth int

const (
	// Numbered covers the namespaces for which the host has an NSID: every veth
	// peer, and every container that we attached. It uses only netlink.
	Numbered Depth = iota
	// Named adds the entries of /run/netns and /run/docker/netns.
	Named
	// Everything adds what any mount, thread or descriptor holds, and the CNI ADDs
	// that are running. It walks /proc, so it is not for use under the host lock.
	Everything
)

// Scan is the evidence about containers of which there is no record. It is not safe
// for concurrent use.
type Scan struct {
	depth Depth
	// users has a function for each link with the address. It returns nil for one
	// that has vanished or belongs to a nested host.
	users map[netip.Addr][]func() *User
	// entered has the inodes of the namespaces that were read from the inside, and
	// linksAt their links, by path.
	entered map[uint64]bool
	linksAt map[string][]model.Link
	// adding has the container IDs for which another process runs a CNI ADD. Their
	// addresses may be leased and not yet configured.
	adding map[string]bool
	// err is the first failure. cutOff says that some NSIDs may be missing, though
	// none of a veth peer.
	err    error
	cutOff bool
}

func newScan(depth Depth) *Scan {
	return &Scan{depth: depth, users: map[netip.Addr][]func() *User{}, entered: map[uint64]bool{}, linksAt: map[string][]model.Link{}}
}

// ScanNamespaces lists the addresses in the host's other network namespaces. It
// returns when ctx ends, if not before.
func ScanNamespaces(ctx context.Context, depth Depth) *Scan {
	s, err := unlessDone(ctx, func() *Scan {
		s := newScan(depth)
		s.run(ctx)
		return s
	})
	if err != nil {
		return &Scan{err: err}
	}
	return s
}

// Err says what the scan could not see.
func (s *Scan) Err() error {
	err := s.err
	if err == nil && s.cutOff {
		err = errors.New("there are more namespace IDs than the kernel lists")
	}
	if err != nil {
		return fmt.Errorf("scan network namespaces: %w", err)
	}
	return nil
}

// Failed is Err without the cut-off list of NSIDs, which hides no veth.
func (s *Scan) Failed() error {
	if s.err == nil {
		return nil
	}
	return s.Err()
}

// Adding reports whether a scan of Everything saw another process run a CNI ADD for
// the container, whose rules may then be incomplete.
func (s *Scan) Adding(containerID string) bool { return s.adding[containerID] }

func (s *Scan) fail(err error) { s.err = cmp.Or(s.err, err) }

func (s *Scan) run(ctx context.Context) {
	// ADDs come first: one that ends after this has configured its address.
	if s.depth == Everything {
		s.adding, s.err = runningAdds(ctx)
	}
	unvisited := s.listNSIDs()
	if s.depth >= Named {
		s.fail(walk(ctx, s.depth, func(netns *sandbox.Netns) (more bool) {
			delete(unvisited, netns.NSID)
			s.fail(unlessForeign(s.enter(netns)))
			return true
		}))
	}
	for id := range unvisited {
		if ctx.Err() == nil {
			s.fail(unlessForeign(s.query(id)))
		}
	}
	s.fail(context.Cause(ctx))
}

// listNSIDs returns the IDs of the other namespaces. It does not rely on the kernel's list alone,
// which may be cut off: the host's links name the veth peers, and a scan of Everything finds the rest in /proc.
func (s *Scan) listNSIDs() map[model.NSID]bool {
	veths, linksErr := rtnl.Host.LinksOfKind("veth")
	listed, complete, listErr := rtnl.NSIDs()
	own, ownErr := rtnl.HostNSID()
	s.fail(cmp.Or(linksErr, listErr, ownErr))
	s.cutOff = !complete && s.depth != Everything
	ids := map[model.NSID]bool{}
	for _, id := range listed {
		ids[id] = true
	}
	for _, veth := range veths {
		ids[veth.ParentNS] = true
	}
	delete(ids, model.NoNSID)
	delete(ids, own)
	return ids
}

// unlessDone returns the result of f, or abandons f when ctx ends: a system call
// that waits for a stuck process or file system cannot be interrupted.
func unlessDone[T any](ctx context.Context, f func() T) (result T, err error) {
	done := make(chan T, 1)
	go func() { done <- f() }()
	select {
	case result = <-done:
		return result, nil
	case <-ctx.Done():
		return result, context.Cause(ctx)
	}
}
