package spec

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// NodesUnknown reports whether the realm has a cluster network whose other nodes it cannot tell
// from machines outside.
func (d Realm) NodesUnknown() bool {
	return slices.ContainsFunc(d.Remote, func(r model.RemoteNetwork) bool { return r.NodesUnknown })
}

// addNode notes another node's addresses.
func (d *Evaluator) addNode(node model.RemoteNode) {
	for _, addr := range node.Addrs {
		d.nodes[addr] = append(d.nodes[addr], node)
	}
}

// nodeAt returns the other node that has an address.
func (d *Evaluator) nodeAt(addr netip.Addr) Party {
	portsUnknown := slices.ContainsFunc(d.nodes[addr], func(n model.RemoteNode) bool { return n.PortsUnknown })
	return Party{Endpoint: Endpoint{Kind: OtherHost, Addr: addr, PortsUnknown: portsUnknown}}
}

func (d *Evaluator) isRemote(addr netip.Addr) bool {
	_, elsewhere := d.Elsewhere(addr)
	return elsewhere
}

// remoteAt returns whoever has an address of the range on another node, other than that node itself.
func (d *Evaluator) remoteAt(addr netip.Addr) Party {
	if job, known := d.remote[addr]; known {
		return d.partyOf(job)
	}
	return Party{Endpoint: Endpoint{Kind: Unknown, Addr: addr}}
}

// Follow returns the container and the port that a mapped port of another node leads to.
func (d *Evaluator) Follow(addr netip.Addr, port Port) (container netip.Addr, to Port, mapped bool) {
	// An address may have moved to this host since its former holder was last heard of.
	if d.At(addr).Kind != OtherHost {
		return container, to, false
	}
	if d.ports[addr] == nil {
		d.ports[addr] = map[Port]netip.AddrPort{}
		for _, node := range d.nodes[addr] {
			if !slices.Contains(node.PortAddrs, addr) {
				continue
			}
			for _, p := range node.Ports.On(addr) {
				d.ports[addr][PortOf(Protocol(p.Protocol.Number()), p.At.Port())] = p.To
			}
		}
	}
	target, mapped := d.ports[addr][port]
	return target.Addr(), PortOf(port.Protocol(), target.Port()), mapped
}

// ContainersBehind returns the addresses of the containers whose connections may come masqueraded
// from an address of another node.
func (d *Evaluator) ContainersBehind(node netip.Addr) (addrs []netip.Addr) {
	if d.isRemote(node) {
		return nil // That is its gateway.
	}
	for addr := range d.remote {
		holds := func(subnet netip.Prefix) bool { return subnet.Contains(addr) }
		if slices.ContainsFunc(d.nodes[node], func(n model.RemoteNode) bool { return slices.ContainsFunc(n.Subnets, holds) }) {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// JudgeNew is Judge for a connection that is yet to be opened. One that is open already was told from
// a container's when it began.
func (d *Evaluator) JudgeNew(from, to netip.Addr, port Port) Verdict {
	verdict := d.Judge(from, to, port)
	fromUnawareNode := !d.isRemote(from) && slices.ContainsFunc(d.nodes[from], func(n model.RemoteNode) bool { return n.Unaware })
	if fromUnawareNode && d.members[to] != nil {
		verdict[1] = Consent{Direction: Ingress, Reason: MayBeContainer}
	}
	return verdict
}

// clientAt is At for the client of a connection. For a container of another node, this node's host
// is another host, which comes from its gateway's address.
func (d *Evaluator) clientAt(from, to netip.Addr) Party {
	client := d.At(from)
	span, elsewhere := d.Elsewhere(to)
	if client.Kind == Host && elsewhere {
		return Party{Endpoint: Endpoint{Kind: OtherHost, Addr: model.GatewayOf(span.Own)}}
	}
	return client
}

// leavesItsNetwork reports whether a container would connect to another node's from outside the
// cluster network.
func (d *Evaluator) leavesItsNetwork(from, to netip.Addr) bool {
	span, elsewhere := d.Elsewhere(to)
	return elsewhere && d.members[from] != nil && !span.Own.Contains(from)
}
