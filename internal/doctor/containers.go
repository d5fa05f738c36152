package doctor

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"nomad-bridge-cni/internal/firewall"
	"nomad-bridge-cni/internal/gc"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/sandbox"
	"nomad-bridge-cni/pkg/portmap"
)

// runningContainer is a running container, whether we attached it or stock plugins did.
type runningContainer struct {
	portmap.Owner
	// record is nil for a stock container.
	record *model.Attachment
	addrs  []netip.Addr
	// masqueraded are those of addrs that should have a stock rule.
	masqueraded []masqueraded
	// ports are the mappings that should lead to it: none that a newer container took.
	ports []port
	// listeners looks into the container once. It is set if there are ports.
	listeners func() ([]sandbox.Listener, error)
}

// port is a mapping in one address family.
type port struct {
	portmap.Mapping
	to      netip.AddrPort
	backend model.Backend
}

func (c runningContainer) String() string {
	if c.record != nil {
		return c.record.String()
	}
	return fmt.Sprintf("stock container %s on network %s", c.ContainerID, c.Network)
}

func (x *exam) findContainers(ctx context.Context, leased []masqueraded) {
	sets := slices.Clone(x.seen.Rules.PortSets)
	for _, rec := range x.seen.In(model.Attached) {
		x.containers = append(x.containers, runningContainer{Owner: rec.Owner(), record: rec, addrs: rec.Addrs()})
	}
	// Stock plugins append their rules, so the last is the newest.
	for _, stock := range slices.Backward(x.seen.Stock) {
		recorded := slices.ContainsFunc(slices.Concat(x.seen.Attachments, x.seen.Pending), func(rec *model.Attachment) bool {
			return rec.Owner() == stock.Owner
		})
		if recorded || x.isLeftover(stock.Owner) {
			continue
		}
		x.containers = append(x.containers, runningContainer{Owner: stock.Owner, addrs: stock.Addrs})
		p := model.PortSet{Owner: stock.Owner, Backend: model.IPTables, Mappings: stock.Mappings}
		for _, addr := range stock.Addrs {
			p.Targets = append(p.Targets, model.HostPrefix(addr))
		}
		sets = append(sets, p)
	}
	for _, m := range leased {
		x.addMasqueraded(m)
	}
	x.Running = len(x.containers)

	for socket, forward := range firewall.Resolve(sets) {
		at := slices.IndexFunc(x.containers, func(c runningContainer) bool {
			return c.Owner == forward.By.Owner && slices.Contains(c.addrs, forward.To.Addr())
		})
		if at >= 0 && (x.Port == 0 || x.Port == socket.Port()) {
			x.containers[at].ports = append(x.containers[at].ports, port{socket.Mapping(forward.To.Port()), forward.To, forward.By.Backend})
		}
	}
	for i, c := range x.containers {
		if len(c.ports) > 0 {
			x.containers[i].listeners = sync.OnceValues(func() ([]sandbox.Listener, error) { return x.listenersOf(ctx, c) })
		}
		slices.SortFunc(c.ports, func(a, b port) int {
			return cmp.Or(cmp.Compare(a.HostPort, b.HostPort), a.HostIP.Compare(b.HostIP), cmp.Compare(a.Protocol, b.Protocol))
		})
	}
}

func (x *exam) isLeftover(owner portmap.Owner) bool {
	return slices.ContainsFunc(x.leftovers, func(l gc.Leftover) bool {
		return l.Kind == gc.Rules && l.Network == owner.Network && l.ContainerID == owner.ContainerID
	})
}

// String leaves out the address if the port is on all of IPv4's.
func (p port) String() string {
	if p.HostIP == netip.IPv4Unspecified() {
		p.HostIP = netip.Addr{}
	}
	return p.Mapping.String()
}
