package sandbox

import (
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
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
	err = n.Do(func() (err error) {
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

// inside returns a netlink socket in the namespace. A request by NSID would have the
// kernel search all of the host's NSIDs, and perhaps assign further ones.
func (n *Netns) inside() (_ *rtnl.Socket, err error) {
	if n.socket == nil {
		err = n.Do(func() (err error) {
			n.socket, err = rtnl.Open()
			return err
		})
	}
	return n.socket, err
}

// query makes a request from the inside.
func query[T any](n *Netns, request func(*rtnl.Socket) (T, error)) (answer T, err error) {
	socket, err := n.inside()
	if err != nil {
		return answer, err
	}
	return request(socket)
}

func (n *Netns) addrs(index int) ([]rtnl.Addr, error) {
	return query(n, func(s *rtnl.Socket) ([]rtnl.Addr, error) { return s.Addrs(index) })
}
