package sandbox

import (
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/rtnl"
)

// View is a namespace as seen from the inside, where NSIDs are its own.
type View struct {
	Addrs []rtnl.Addr
	Links []model.Link
	// Host is the ParentNS of the links whose parent is on the host.
	Host model.NSID
}

// Inspect reads the namespace without making the host assign any NSID.
func (n *Netns) Inspect() (view View, err error) {
	host, err := hostNetns()
	if err != nil {
		return view, err
	}
	err = n.do(func() (err error) {
		if view.Addrs, err = rtnl.Current.Addrs(0); err != nil {
			return err
		}
		if view.Links, err = rtnl.Current.Links(); err != nil {
			return err
		}
		view.Host, err = rtnl.Current.NSIDOf(host.fd)
		return err
	})
	return view, err
}

// query makes a netlink request about the namespace. By NSID is cheapest, but may
// assign further NSIDs, so until Identify it is made from the inside.
func query[T any](n *Netns, request func(rtnl.Namespace) (T, error)) (answer T, err error) {
	if n.identified {
		return request(rtnl.Namespace(n.NSID))
	}
	err = n.do(func() (err error) {
		answer, err = request(rtnl.Current)
		return err
	})
	return answer, err
}

func (n *Netns) addrs(index int) ([]rtnl.Addr, error) {
	return query(n, func(ns rtnl.Namespace) ([]rtnl.Addr, error) { return ns.Addrs(index) })
}
