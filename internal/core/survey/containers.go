package survey

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// Container is a running container, whether we attached it or stock plugins did.
type Container struct {
	portmap.Owner
	// Record is nil for a stock container.
	Record *model.Attachment
	Addrs  []netip.Addr
	// Masqueraded are those of Addrs for which the stock plugins have written a masquerading rule.
	Masqueraded []Masqueraded
	// Ports are the mappings that should lead to it, without those that a newer container has taken.
	// If Input.Port is set, they are only those of that host port.
	Ports []Port
	// Listeners returns the container's listening sockets, which it reads once. It is nil without Ports.
	Listeners func() ([]sandbox.Listener, error)
}

// PortsAt returns the mappings that lead to one of the container's addresses.
func (c Container) PortsAt(addr netip.Addr) []Port {
	return slices.DeleteFunc(slices.Clone(c.Ports), func(p Port) bool { return p.To.Addr() != addr })
}

// HasOpaquePorts reports whether stock portmap has written the port rules of a container that we
// attached. It may have put them in an nftables table of its own.
func (c Container) HasOpaquePorts() bool { return c.Record != nil && c.Record.Ports.Opaque }

// Port is a mapping in one address family.
type Port struct {
	portmap.Mapping
	To      netip.AddrPort
	Backend model.Backend
}

func (c Container) String() string {
	if c.Record != nil {
		return c.Record.String()
	}
	return fmt.Sprintf("stock container %s on network %s", c.ContainerID, c.Network)
}

// findContainers lists our own containers, and then the stock ones: those that have rules, and
// those that are known only by their leases.
func (x *Survey) findContainers(ctx context.Context, leased []Masqueraded) {
	for _, rec := range x.Seen.In(model.Attached) {
		x.Containers = append(x.Containers, Container{Owner: rec.Owner(), Record: rec, Addrs: rec.Addrs()})
	}
	stockSets := x.addStockContainers()
	for _, m := range leased {
		x.addMasqueraded(m)
	}
	x.assignPorts(slices.Concat(x.Seen.Rules.PortSets, stockSets))
	for i, c := range x.Containers {
		if len(c.Ports) > 0 {
			x.Containers[i].Listeners = sync.OnceValues(func() ([]sandbox.Listener, error) { return x.listenersOf(ctx, c) })
		}
	}
}

// addStockContainers adds the running containers that have stock rules, and returns their mappings.
func (x *Survey) addStockContainers() (sets []model.PortSet) {
	records := slices.Concat(x.Seen.Attachments, x.Seen.Pending)
	// Stock plugins append their rules, so the last is the newest.
	for _, stock := range slices.Backward(x.Seen.Stock) {
		recorded := slices.ContainsFunc(records, func(rec *model.Attachment) bool { return rec.Owner() == stock.Owner })
		if recorded || x.IsLeftover(stock.Owner) {
			continue
		}
		x.Containers = append(x.Containers, Container{Owner: stock.Owner, Addrs: stock.Addrs})
		set := model.PortSet{Owner: stock.Owner, Backend: model.IPTables, Mappings: stock.Mappings}
		for _, addr := range stock.Addrs {
			set.Targets = append(set.Targets, model.HostPrefix(addr))
		}
		sets = append(sets, set)
	}
	return sets
}

// assignPorts gives each host port to the one container that should get its clients.
func (x *Survey) assignPorts(sets []model.PortSet) {
	for socket, forward := range firewall.Resolve(sets) {
		if x.Port != 0 && x.Port != socket.Port() {
			continue
		}
		at := slices.IndexFunc(x.Containers, func(c Container) bool {
			return c.Owner == forward.By.Owner && slices.Contains(c.Addrs, forward.To.Addr())
		})
		if at >= 0 {
			port := Port{Mapping: socket.Mapping(forward.To.Port()), To: forward.To, Backend: forward.By.Backend}
			x.Containers[at].Ports = append(x.Containers[at].Ports, port)
		}
	}
	for _, c := range x.Containers {
		slices.SortFunc(c.Ports, func(a, b Port) int {
			return cmp.Or(cmp.Compare(a.HostPort, b.HostPort), a.HostIP.Compare(b.HostIP), cmp.Compare(a.Protocol, b.Protocol))
		})
	}
}

// IsLeftover reports whether gc would remove a stock container's rules.
func (x *Survey) IsLeftover(owner portmap.Owner) bool {
	return slices.ContainsFunc(x.Leftovers, func(l heal.Leftover) bool {
		return l.Kind == heal.LeftRules && l.Network == owner.Network && l.ContainerID == owner.ContainerID
	})
}

// String leaves out the address if the port is on all of IPv4's.
func (p Port) String() string {
	if p.HostIP == netip.IPv4Unspecified() {
		p.HostIP = netip.Addr{}
	}
	return p.Mapping.String()
}

// ServedBy reports whether one of a container's sockets takes the port's clients.
func (p Port) ServedBy(listeners []sandbox.Listener) bool {
	return slices.ContainsFunc(listeners, func(l sandbox.Listener) bool {
		return l.Protocol == p.Protocol && l.Port() == p.ContainerPort && l.Accepts(p.To.Addr())
	})
}

// Spare reports whether p is the unused half of a pair of TCP and UDP mappings,
// which a firewall does well to keep closed.
func (c Container) Spare(p Port) bool {
	listeners, _ := c.Listeners() // If they cannot be read, both halves count as in use.
	return p.Protocol != portmap.SCTP && !p.ServedBy(listeners) && slices.ContainsFunc(c.Ports, func(twin Port) bool {
		return twin.HostPort == p.HostPort && twin.To == p.To && twin.ServedBy(listeners)
	})
}

func (x *Survey) listenersOf(ctx context.Context, c Container) ([]sandbox.Listener, error) {
	var home model.Sandbox
	if c.Record != nil {
		home = c.Record.Sandbox
	} else if user, err := x.userOf(c.Ports[0].To.Addr()); err == nil {
		home = user.Sandbox
	} else {
		return nil, err
	}
	netns, err := liveness.Open(ctx, home)
	if err != nil {
		return nil, err
	}
	defer netns.Close()
	return netns.Listeners()
}

// userOf finds a stock container by its address.
func (x *Survey) userOf(addr netip.Addr) (liveness.User, error) {
	users := x.scan().Users(addr)
	if len(users) != 1 {
		return liveness.User{}, cmp.Or(x.scan().Err(), fmt.Errorf("%d namespaces have its address", len(users)))
	}
	return users[0], nil
}
