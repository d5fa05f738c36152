package liveness

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// Verdict says whether a container still runs.
type Verdict int

// What could not be seen is Unknown. Only Gone permits freeing anything.
const (
	Unknown Verdict = iota
	Alive
	Gone
)

func (v Verdict) String() string { return [...]string{"unknown", "alive", "gone"}[v] }

// Of judges an attachment by the links that its record names.
func Of(rec *model.Attachment) Verdict {
	var links []model.LinkID
	for _, iface := range rec.Interfaces {
		links = append(links, iface.LinkID)
	}
	return OfLinks(rec.Sandbox, links)
}

// ofAddrs judges an attachment by whether its namespace still has one of its addresses,
// perhaps on a link that has taken the place of its own.
func ofAddrs(rec *model.Attachment) Verdict {
	if rec.Sandbox.NSID == model.NoNSID {
		return Gone
	}
	addrs, err := rtnl.Namespace(rec.Sandbox.NSID).Addrs(0)
	switch {
	case err != nil:
		return Unknown
	case slices.ContainsFunc(addrs, func(a rtnl.Addr) bool { return rec.Has(a.Addr()) }):
		return Alive
	}
	return Gone
}

// OfLinks judges a recorded attachment by whether the kernel still has one of its
// links, or its namespace if no link was made yet. A missing path proves nothing.
func OfLinks(s model.Sandbox, links []model.LinkID) Verdict {
	if s.NSID == model.NoNSID && s.Cookie != 0 {
		return Unknown // a real namespace, but netlink has no name for it
	}
	links = slices.DeleteFunc(slices.Clone(links), func(id model.LinkID) bool { return id.Index == 0 })
	if len(links) == 0 {
		links = []model.LinkID{{Index: rtnl.LoopbackIndex}}
	}
	verdict := Gone
	for _, id := range links {
		link, err := sandbox.Find(s, id)
		if err != nil {
			verdict = Unknown
		} else if link != nil {
			return Alive
		}
	}
	return verdict
}

// Subject is what a lease or a rule says about a container that has no record.
type Subject struct {
	// ContainerID is empty if only the addresses count. IfName is empty if unknown.
	ContainerID, IfName string
	Addrs               []netip.Addr
	// Veth says that the addresses would be on a veth whose other end is on the host.
	Veth bool
}

// Judge tells whether a subject still runs. Read its lease or rule before making the scan, so that
// the container is seen either in its ADD or with its address.
//
// Gone takes a scan of Everything, except for a subject with Veth and no ContainerID.
func (s *Scan) Judge(subject Subject) Verdict {
	if slices.ContainsFunc(subject.Addrs, func(addr netip.Addr) bool { return len(s.Users(addr)) > 0 }) {
		return Alive
	}
	deepEnough := s.depth == Everything || (subject.ContainerID == "" && subject.Veth)
	if s.err != nil || !deepEnough {
		return Unknown
	}
	if s.adding[subject.ContainerID] || s.namedNamespaceIsConnected(subject) {
		return Unknown
	}
	return Gone
}

// namedNamespaceIsConnected reports whether a namespace that is named after the container, as
// runtimes name them, still has its link. Some runtimes move the address off the link, as into a
// virtual machine, so such a namespace is reason for doubt.
func (s *Scan) namedNamespaceIsConnected(subject Subject) bool {
	return slices.ContainsFunc(s.linksAt[netnsDir+"/"+subject.ContainerID], func(l model.Link) bool {
		return l.Name == subject.IfName || (subject.IfName == "" && l.ParentNS != model.NoNSID)
	})
}

// JudgeSubnet tells whether a container has an address in subnet, other than those for which
// recorded is true. The subnet must be one that our rules serve: its containers then have
// NSIDs, so a scan of any depth can prove that there is none.
func (s *Scan) JudgeSubnet(subnet netip.Prefix, recorded func(netip.Addr) bool) Verdict {
	for addr := range s.users {
		if subnet.Contains(addr) && !recorded(addr) && slices.ContainsFunc(s.Users(addr), func(u User) bool { return u.Container }) {
			return Alive
		}
	}
	if s.Err() != nil {
		return Unknown
	}
	return Gone
}
