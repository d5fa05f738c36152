package doctor

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"nomad-bridge-cni/internal/attach"
	"nomad-bridge-cni/internal/firewall"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/sandbox"
	"nomad-bridge-cni/pkg/portmap"
)

// tenant is a running container, whether we attached it or stock plugins did.
type tenant struct {
	portmap.Owner
	// record is nil for a stock container.
	record *ledger.Record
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

func (t tenant) String() string {
	if t.record != nil {
		return t.record.String()
	}
	return fmt.Sprintf("stock container %s on network %s", t.ContainerID, t.Network)
}

func (x *exam) findTenants(ctx context.Context, leased []masqueraded) {
	publications := slices.Clone(x.seen.Rules.PortSets)
	for _, rec := range x.seen.Live {
		x.tenants = append(x.tenants, tenant{Owner: rec.Owner(), record: rec, addrs: rec.Addrs()})
	}
	// Stock plugins append their rules, so the last is the newest.
	for _, stock := range slices.Backward(x.seen.Stock) {
		recorded := slices.ContainsFunc(slices.Concat(x.seen.Live, x.seen.Dead, x.seen.Pending), func(rec *ledger.Record) bool {
			return rec.Owner() == stock.Owner
		})
		if recorded || x.isLeftover(stock.Owner) {
			continue
		}
		x.tenants = append(x.tenants, tenant{Owner: stock.Owner, addrs: stock.Addrs})
		p := model.PortSet{Owner: stock.Owner, Backend: model.IPTables, Mappings: stock.Mappings}
		for _, addr := range stock.Addrs {
			p.Targets = append(p.Targets, netip.PrefixFrom(addr, addr.BitLen()))
		}
		publications = append(publications, p)
	}
	for _, m := range leased {
		x.addMasqueraded(m)
	}
	x.Running = len(x.tenants)

	for socket, forward := range firewall.Resolve(publications) {
		at := slices.IndexFunc(x.tenants, func(t tenant) bool {
			return t.Owner == forward.By.Owner && slices.Contains(t.addrs, forward.To.Addr())
		})
		for _, protocol := range []portmap.Protocol{portmap.TCP, portmap.UDP, portmap.SCTP} {
			if at >= 0 && protocol.Number() == socket.Protocol && (x.Port == 0 || x.Port == socket.Port()) {
				m := portmap.Mapping{Protocol: protocol, HostIP: socket.Addr(), HostPort: socket.Port(), ContainerPort: forward.To.Port()}
				x.tenants[at].ports = append(x.tenants[at].ports, port{m, forward.To, forward.By.Backend})
			}
		}
	}
	for i, t := range x.tenants {
		if len(t.ports) > 0 {
			x.tenants[i].listeners = sync.OnceValues(func() ([]sandbox.Listener, error) { return x.listenersOf(ctx, t) })
		}
		slices.SortFunc(t.ports, func(a, b port) int {
			return cmp.Or(cmp.Compare(a.HostPort, b.HostPort), a.HostIP.Compare(b.HostIP), cmp.Compare(a.Protocol, b.Protocol))
		})
	}
}

func (x *exam) isLeftover(owner portmap.Owner) bool {
	return slices.ContainsFunc(x.leftovers, func(l attach.Leftover) bool {
		return l.Kind == attach.LeftRules && l.Network == owner.Network && l.ContainerID == owner.ContainerID
	})
}

// String leaves out the address if the port is on all of IPv4's.
func (p port) String() string {
	if p.HostIP == netip.IPv4Unspecified() {
		p.HostIP = netip.Addr{}
	}
	return p.Mapping.String()
}
