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
	// Masqueraded are those of addrs that should have a stock rule.
	Masqueraded []Masqueraded
	// Ports are the mappings that should lead to it: none that a newer container took.
	Ports []Port
	// Listeners looks into the container once. It is set if there are ports.
	Listeners func() ([]sandbox.Listener, error)
}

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

func (x *Survey) findContainers(ctx context.Context, leased []Masqueraded) {
	sets := slices.Clone(x.Seen.Rules.PortSets)
	for _, rec := range x.Seen.In(model.Attached) {
		x.Containers = append(x.Containers, Container{Owner: rec.Owner(), Record: rec, Addrs: rec.Addrs()})
	}
	// Stock plugins append their rules, so the last is the newest.
	for _, stock := range slices.Backward(x.Seen.Stock) {
		recorded := slices.ContainsFunc(slices.Concat(x.Seen.Attachments, x.Seen.Pending), func(rec *model.Attachment) bool {
			return rec.Owner() == stock.Owner
		})
		if recorded || x.IsLeftover(stock.Owner) {
			continue
		}
		x.Containers = append(x.Containers, Container{Owner: stock.Owner, Addrs: stock.Addrs})
		p := model.PortSet{Owner: stock.Owner, Backend: model.IPTables, Mappings: stock.Mappings}
		for _, addr := range stock.Addrs {
			p.Targets = append(p.Targets, model.HostPrefix(addr))
		}
		sets = append(sets, p)
	}
	for _, m := range leased {
		x.addMasqueraded(m)
	}

	for socket, forward := range firewall.Resolve(sets) {
		at := slices.IndexFunc(x.Containers, func(c Container) bool {
			return c.Owner == forward.By.Owner && slices.Contains(c.Addrs, forward.To.Addr())
		})
		if at >= 0 && (x.Port == 0 || x.Port == socket.Port()) {
			x.Containers[at].Ports = append(x.Containers[at].Ports, Port{socket.Mapping(forward.To.Port()), forward.To, forward.By.Backend})
		}
	}
	for i, c := range x.Containers {
		if len(c.Ports) > 0 {
			x.Containers[i].Listeners = sync.OnceValues(func() ([]sandbox.Listener, error) { return x.listenersOf(ctx, c) })
		}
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
	listeners, _ := c.Listeners() // in doubt, both are in use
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
