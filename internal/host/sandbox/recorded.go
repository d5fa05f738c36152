package sandbox

import (
	"errors"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
)

// Reopen returns the namespace through the first of hint and its recorded path
// that still leads to it, or nil.
func Reopen(s model.Sandbox, hint string) *Netns {
	for _, path := range slices.Compact([]string{hint, s.Path}) {
		if path == "" {
			continue
		}
		if n, err := Open(path); err == nil {
			if s.Is(n.Sandbox) {
				return n
			}
			n.Close()
		}
	}
	return nil
}

// idIsReliable reports whether the NSID cannot have passed to another namespace: it is one of
// our unique ones, or the recorded path still leads to this namespace.
func idIsReliable(s model.Sandbox) bool {
	if s.NSID >= uniqueFloor {
		return true
	}
	n := Reopen(s, "")
	n.Close()
	return n != nil
}

// Find returns the link if it still exists, and nil if it or its whole namespace
// is gone.
func Find(s model.Sandbox, id model.LinkID) (*model.Link, error) {
	if s.NSID == model.NoNSID || id.Index == 0 {
		return nil, nil
	}
	link, err := rtnl.Namespace(s.NSID).LinkAt(id.Index)
	if link == nil || link.MAC == id.MAC || idIsReliable(s) {
		return link, err
	}
	return nil, nil
}

// Addrs returns a link's addresses, other than link-local IPv6.
func Addrs(s model.Sandbox, link *model.Link) ([]netip.Prefix, error) {
	if s.NSID == model.NoNSID { // the request would go to the host
		return nil, errors.New("list addresses: the namespace has no ID")
	}
	return rtnl.Namespace(s.NSID).UsableAddrs(link.Index)
}

// Remove deletes a virtual link by calling del, if the link still exists. A physical one stays, since
// it goes back to the host.
func Remove(s model.Sandbox, id model.LinkID, del func(ns rtnl.Namespace, index int) error) error {
	link, err := Find(s, id)
	if link == nil || link.Kind == "device" {
		return err
	}
	if s.NSID < uniqueFloor { // del may act late, when that ID is another namespace's
		del = rtnl.Namespace.DeleteLink
	}
	return del(rtnl.Namespace(s.NSID), link.Index)
}

// RemoveNew deletes what an unfinished ADD made: links that are not among
// before and have one of names, or the temporary name that stock plugins give a
// link until it is in place.
func RemoveNew(s model.Sandbox, before []int, names []string) error {
	if s.NSID == model.NoNSID || !idIsReliable(s) {
		return nil
	}
	ns := rtnl.Namespace(s.NSID)
	links, err := ns.Links()
	for _, link := range links {
		temporary := strings.HasPrefix(link.Name, "veth") && slices.Contains([]string{"macvlan", "ipvlan", "vlan"}, link.Kind)
		if !slices.Contains(before, link.Index) && (temporary || slices.Contains(names, link.Name)) {
			err = errors.Join(err, ns.DeleteLink(link.Index))
		}
	}
	return err
}

// Verify checks that the container has the interfaces and addresses of its record.
func Verify(rec *model.Attachment) error {
	for _, iface := range rec.Interfaces {
		if iface.Index == 0 {
			continue // a delegate reported it without making it
		}
		link, err := Find(rec.Sandbox, iface.LinkID)
		switch {
		case err != nil:
			return err
		case link == nil || link.Name != iface.Name:
			return cnierr.ContainerBroken.Errorf("%s has lost its interface %s", rec, iface.Name)
		case !link.Up && !iface.Dormant:
			return cnierr.ContainerBroken.Errorf("interface %s of %s is down", iface.Name, rec)
		}
		have, err := Addrs(rec.Sandbox, link)
		if err != nil {
			return err
		}
		for _, addr := range iface.Addrs {
			if !model.HasAddr(have, addr.Addr()) {
				return cnierr.ContainerBroken.Errorf("interface %s of %s has lost its address %s", iface.Name, rec, addr)
			}
		}
	}
	return nil
}

// OfCall opens and identifies the namespace that a runtime has passed in CNI_NETNS.
func OfCall(path string) (*Netns, error) {
	n, err := open(path, (*Netns).Identify)
	if err != nil {
		return nil, cnierr.Environment.Errorf("CNI_NETNS: %s %w; give the path of the container's", path, err)
	}
	return n, nil
}
