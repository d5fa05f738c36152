package hostnet

import (
	"errors"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Sandbox identifies a container's network namespace until the next boot.
type Sandbox struct {
	// Path is where the namespace was. It may since have been removed or reused.
	Path string `json:"path"`
	NSID NSID   `json:"nsid"`
	// Cookie tells apart the namespaces that had one reusable NSID in turn.
	Cookie uint64 `json:"cookie,omitempty"`
}

// NoSandbox stands for a namespace that is unknown or gone.
var NoSandbox = Sandbox{NSID: here}

// Is reports whether both are the same namespace, by whatever path.
func (s Sandbox) Is(o Sandbox) bool {
	return s.NSID != here && s.NSID == o.NSID && s.Cookie == o.Cookie
}

// Open returns the namespace through the first of hint and Path that still
// leads to it, or nil.
func (s Sandbox) Open(hint string) *Netns {
	for _, path := range slices.Compact([]string{hint, s.Path}) {
		if path == "" {
			continue
		}
		if n, err := OpenNetns(path); err == nil {
			if s.Is(n.Sandbox) {
				return n
			}
			n.Close()
		}
	}
	return nil
}

// certain reports whether NSID still means this namespace, or none.
func (s Sandbox) certain() bool {
	if s.NSID >= uniqueFloor {
		return true
	}
	n := s.Open("")
	n.Close()
	return n != nil
}

// LinkID identifies a link in a sandbox.
type LinkID struct {
	Name  string `json:"name"`
	Index int    `json:"index,omitempty"`
	MAC   string `json:"mac,omitempty"`
}

// Link is a link as it is now.
type Link struct {
	LinkID
	Kind string
	Up   bool
	// HostIndex is the host's end of a veth, or the parent of a macvlan.
	HostIndex int
}

func linkOf(l netlink.Link, err error) (*Link, error) {
	if l == nil || err != nil {
		return nil, err
	}
	a := l.Attrs()
	return &Link{LinkID{a.Name, a.Index, a.HardwareAddr.String()}, l.Type(), a.RawFlags&unix.IFF_UP != 0, a.ParentIndex}, nil
}

// Link returns the link that has this name now, or nil.
func (n *Netns) Link(name string) (*Link, error) { return linkOf(n.NSID.linkNamed(name)) }

// Indexes lists the links that the namespace has now.
func (n *Netns) Indexes() ([]int, error) {
	links, err := n.NSID.links()
	indexes := make([]int, len(links))
	for i, link := range links {
		indexes[i] = link.Attrs().Index
	}
	return indexes, err
}

// Wired reports whether the namespace has a link of that name or, for "", any that
// leads to another namespace.
func (n *Netns) Wired(name string) (bool, error) {
	links, err := n.NSID.links()
	return slices.ContainsFunc(links, func(l netlink.Link) bool {
		return l.Attrs().Name == name || (name == "" && l.Attrs().NetNsID >= 0)
	}), err
}

// Find returns the link if it still exists, and nil if it or its whole namespace
// is gone. It needs no path.
func (s Sandbox) Find(id LinkID) (*Link, error) {
	if s.NSID == here || id.Index == 0 {
		return nil, nil
	}
	link, err := linkOf(s.NSID.linkAt(id.Index))
	if link == nil || link.MAC == id.MAC || s.certain() {
		return link, err
	}
	return nil, nil
}

// Exists reports whether the namespace can be shown to exist still.
func (s Sandbox) Exists() (bool, error) {
	link, err := s.Find(LinkID{Index: loopbackIndex})
	return link != nil, err
}

// Addrs returns a link's addresses, other than link-local IPv6.
func (s Sandbox) Addrs(link *Link) ([]netip.Prefix, error) {
	addrs, err := s.NSID.addresses(link.Index)
	return usable(addrs), err
}

// Remove deletes the link if it still exists.
func (s Sandbox) Remove(id LinkID) error {
	link, err := s.Find(id)
	if link == nil {
		return err
	}
	return s.NSID.deleteLink(link.Index)
}

// RemoveNew deletes what an unfinished ADD made: links that are not among
// before and have one of names, or the temporary name that stock plugins give a
// link until it is in place.
func (s Sandbox) RemoveNew(before []int, names []string) error {
	if s.NSID == here || !s.certain() {
		return nil
	}
	links, err := s.NSID.links()
	for _, link := range links {
		a := link.Attrs()
		temporary := strings.HasPrefix(a.Name, "veth") && slices.Contains([]string{"macvlan", "ipvlan", "vlan"}, link.Type())
		if !slices.Contains(before, a.Index) && (temporary || slices.Contains(names, a.Name)) {
			err = errors.Join(err, s.NSID.deleteLink(a.Index))
		}
	}
	return err
}
