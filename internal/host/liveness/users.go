package liveness

import (
	"cmp"
	"fmt"
	"iter"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// User is a link in another namespace that has an address.
type User struct {
	// Sandbox has an NSID, a Path that led to the namespace, or both.
	Sandbox model.Sandbox
	// Link.ParentNS is model.NoNSID unless the parent is on the host.
	Link model.Link
	// Container says that the link is of the kind that CNI plugins give to containers:
	// a bridge port, a routed veth, or a child of one of the host's links. The far end
	// of the host's own uplink, if that is a veth, is none.
	Container bool
}

// Users returns the links that have addr. Failing to describe one sets Err.
func (s *Scan) Users(addr netip.Addr) (users []User) {
	for _, describe := range s.users[addr] {
		if user := describe(); user != nil {
			users = append(users, *user)
		}
	}
	return users
}

// All yields every address in use, in ascending order, with its Users.
func (s *Scan) All() iter.Seq2[netip.Addr, []User] {
	return func(yield func(netip.Addr, []User) bool) {
		for _, addr := range slices.SortedFunc(maps.Keys(s.users), netip.Addr.Compare) {
			if users := s.Users(addr); len(users) > 0 && !yield(addr, users) {
				return
			}
		}
	}
}

// enter reads a namespace from the inside.
func (s *Scan) enter(netns *sandbox.Netns) error {
	view, err := netns.Inspect()
	if err != nil {
		return fmt.Errorf("enter %s: %w", netns.Path, err)
	}
	s.linksAt[netns.Path] = view.Links
	if s.entered[netns.Inode()] {
		return nil // it was read before, by another path
	}
	s.entered[netns.Inode()] = true
	s.addUsers(netns.Sandbox, view.Addrs, func(index int) (*model.Link, model.NSID, error) {
		if at := slices.IndexFunc(view.Links, func(l model.Link) bool { return l.Index == index }); at >= 0 {
			return &view.Links[at], view.Host, nil
		}
		return nil, view.Host, nil
	})
	return nil
}

// query reads a namespace by its NSID. Describing a link that way makes the kernel
// give the parent's namespace an NSID, so it waits until its address is asked about.
func (s *Scan) query(id model.NSID) error {
	addrs, err := rtnl.Namespace(id).Addrs(0)
	s.addUsers(model.Sandbox{NSID: id}, addrs, func(index int) (*model.Link, model.NSID, error) {
		link, linkErr := rtnl.Namespace(id).LinkAt(index)
		host, hostErr := rtnl.HostNSID()
		return link, host, cmp.Or(linkErr, hostErr)
	})
	return err
}

// linkLookup returns a link, or nil, and the ParentNS that stands for the host.
type linkLookup func(index int) (link *model.Link, host model.NSID, err error)

// addUsers notes the usable addresses of one namespace. Their links are looked up on first use.
func (s *Scan) addUsers(in model.Sandbox, addrs []rtnl.Addr, lookup linkLookup) {
	for _, a := range addrs {
		if !a.Usable() {
			continue
		}
		s.users[a.Addr()] = append(s.users[a.Addr()], sync.OnceValue(func() *User {
			link, host, err := lookup(a.Link)
			s.fail(err)
			// A link that hangs off some third namespace belongs to a nested host.
			if link == nil || (link.ParentNS != model.NoNSID && link.ParentNS != host) {
				return nil
			}
			return &User{in, *link, s.isContainerLink(link)}
		}))
	}
}

func (s *Scan) isContainerLink(link *model.Link) bool {
	if link.Kind != "veth" {
		return link.Parent != 0
	}
	if link.ParentNS == model.NoNSID {
		return false
	}
	peer, err := rtnl.Host.LinkAt(link.Parent)
	s.fail(err)
	return peer != nil && (peer.Master != 0 || strings.HasPrefix(peer.Name, "veth"))
}
