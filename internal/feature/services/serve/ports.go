package serve

import (
	"cmp"
	"maps"
	"net/netip"
	"reflect"
	"slices"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/services/catalog"
	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
	"nomad-bridge-cni/pkg/portmap"
)

// Nomad registers most instances at a mapped port of their node. A host translates a connection's destination only
// once, so the balancer must lead straight to the container behind such a port. On a cluster network it does that
// for other nodes' ports too, and the instance then sees its real client.

// ports knows where mapped ports lead.
type ports struct {
	// hostAddrs are this host's own.
	hostAddrs map[netip.Addr]bool
	// own are the ports of our containers, and stock those of containers that stock plugins have attached.
	own, stock firewall.Forwards
	// allocs has the allocation of each of our containers' addresses.
	allocs map[netip.Addr]string
	// peers has other nodes' ports, by each address at which they answer.
	peers map[netip.Addr]peerPorts
	// changed means that an instance may have to be resolved again.
	changed bool
}

type peerPorts struct {
	network string
	ports   model.MappedPorts
}

// A service has no protocol. Nomad maps each port for both.
var protocols = [...]portmap.Protocol{portmap.TCP, portmap.UDP}

// resolve returns the instance with its Via filled in.
func (p *ports) resolve(i catalog.Instance) catalog.Instance {
	addr := i.At.Addr()
	i.Via = catalog.Via{}
	switch {
	case addr.IsLoopback():
		// Every node has this address, so only the allocation tells whose port it is.
		if to := lookUp(p.own, i.At); p.allocs[to.Addr()] == i.Job.Alloc {
			i.Via.To = to
		}
	case p.hostAddrs[addr]:
		i.Via.To = cmp.Or(lookUp(p.own, i.At), lookUp(p.stock, i.At))
	default:
		i.Via = p.peers[addr].via(i.At)
	}
	return i
}

func lookUp(forwards firewall.Forwards, at netip.AddrPort) netip.AddrPort {
	for _, protocol := range protocols {
		if forward, ok := forwards.Lookup(firewall.Socket{Protocol: protocol.Number(), AddrPort: at}); ok {
			return forward.To
		}
	}
	return netip.AddrPort{}
}

func (peer peerPorts) via(at netip.AddrPort) catalog.Via {
	var withNumber model.MappedPorts
	for _, port := range peer.ports {
		if port.At.Port() == at.Port() && slices.Contains(protocols[:], port.Protocol) {
			withNumber = append(withNumber, port)
		}
	}
	found := withNumber.On(at.Addr())
	if len(found) == 0 {
		return catalog.Via{}
	}
	return catalog.Via{To: found[0].To, Network: peer.network}
}

// mayBeStock reports whether a port is this host's, and not that of a container of ours.
func (p *ports) mayBeStock(at netip.AddrPort) bool {
	return p.hostAddrs[at.Addr()] && !lookUp(p.own, at).IsValid()
}

func (p *ports) setHostAddrs(addrs []netip.Addr) {
	current := map[netip.Addr]bool{}
	for _, addr := range addrs {
		current[addr] = true
	}
	p.changed = p.changed || !maps.Equal(p.hostAddrs, current)
	p.hostAddrs = current
}

func (p *ports) setRecords(records []*model.Attachment) {
	newestFirst := slices.SortedStableFunc(slices.Values(records), func(a, b *model.Attachment) int { return cmp.Compare(b.Order, a.Order) })
	var sets []model.PortSet
	p.allocs = map[netip.Addr]string{}
	for _, rec := range newestFirst {
		sets = append(sets, rec.PortSets()...)
		for _, addr := range rec.Addrs() {
			p.allocs[addr] = rec.Job.Alloc
		}
	}
	p.own = firewall.Resolve(sets)
	p.changed = true
}

func (p *ports) setStock(containers []firewall.StockContainer) {
	var sets []model.PortSet
	for _, c := range containers {
		set := model.PortSet{Mappings: c.Mappings}
		for _, addr := range c.Addrs {
			set.Targets = append(set.Targets, model.HostPrefix(addr))
		}
		sets = append(sets, set)
	}
	p.stock = firewall.Resolve(sets)
	p.changed = true
}

// follow takes in what a transaction changes of other nodes' ports. A sample has only the lists that it replaces.
func (p *ports) follow(c reconcile.Change) {
	after := peersIn(c.After)
	if c.Depth >= reconcile.Whole {
		p.changed = p.changed || !reflect.DeepEqual(p.peers, after)
		p.peers = after
		return
	}
	before := peersIn(c.Before)
	p.changed = p.changed || !reflect.DeepEqual(before, after)
	for addr := range before {
		delete(p.peers, addr)
	}
	maps.Copy(p.peers, after)
}

func peersIn(s desired.Snapshot) map[netip.Addr]peerPorts {
	peers := map[netip.Addr]peerPorts{}
	for _, network := range s.Directory().Remote {
		for _, node := range network.Nodes {
			if len(node.Ports) == 0 {
				continue
			}
			for _, addr := range node.PortAddrs {
				peers[addr] = peerPorts{network.Network, node.Ports}
			}
		}
	}
	return peers
}
