package spec

import (
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// NodesUnknown reports whether the realm has a cluster network whose other nodes it cannot tell
// from machines outside.
func (d Realm) NodesUnknown() bool {
	return slices.ContainsFunc(d.Remote, func(r model.RemoteNetwork) bool { return r.NodesUnknown })
}

// Unseen says which of the other nodes' containers this one cannot know, or returns "" if there are none.
func (d Realm) Unseen() string {
	if d.NodesUnknown() {
		return "this node has lost its list of the other nodes"
	}
	var unlisted []netip.Prefix
	for _, network := range d.Remote {
		for _, node := range network.Nodes {
			if node.Unlisted {
				unlisted = append(unlisted, node.Subnets[0])
			}
		}
	}
	switch len(unlisted) {
	case 0:
		return ""
	case 1:
		return fmt.Sprintf("this node has no list of the containers in %s", unlisted[0])
	}
	return fmt.Sprintf("this node has no list of the containers in %s, or of those on %d more nodes", unlisted[0], len(unlisted)-1)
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

// Attempt is a connection that is yet to be opened.
type Attempt struct {
	Client, Server Party
	// From and To are their addresses. A job that does not run has none.
	From, To netip.Addr
	Port     Port
	// Through is the host's address whose mapped port leads to the server, if the client names one.
	Through netip.Addr
}

// AttemptBetween returns the one from one address straight to another.
func (d *Evaluator) AttemptBetween(from, to netip.Addr, port Port) Attempt {
	return Attempt{Client: d.At(from), Server: d.At(to), From: from, To: to, Port: port}
}

// JudgeNew adds to Judge what the tables refuse only to a new connection, because they cannot tell who is
// at its other end. For one that is open already, that was settled when it began, and it outlasts
// the lookup that has let it begin.
func (d *Evaluator) JudgeNew(a Attempt) Verdict {
	verdict := Judge(a.Client, a.Server, a.Port)
	if a.From.IsValid() && a.To.IsValid() {
		verdict = d.judge(a.From, a.To, a.Port, unopened)
	}
	leavesNode := a.Client.Kind == Container && a.Server.Kind == Outside
	if leavesNode && d.NodesUnknown() {
		verdict[0] = Consent{Direction: Egress, Reason: MayBeNode}
	}

	fromNodesOwnAddr := d.nodes[a.From] != nil && !d.isRemote(a.From)
	switch {
	case !fromNodesOwnAddr || d.members[a.To] == nil:
	case slices.ContainsFunc(d.nodes[a.From], func(n model.RemoteNode) bool { return n.Unaware }):
		verdict[1] = Consent{Direction: Ingress, Reason: MayBeContainer}
	case a.Through.IsValid() && !a.Through.IsUnspecified() && !d.isTold(a.Through):
		verdict[1] = Consent{Direction: Ingress, Reason: AddrNotTold}
	}
	return verdict
}

// isTold reports whether the other nodes know an address of this one.
func (d *Evaluator) isTold(addr netip.Addr) bool {
	return slices.ContainsFunc(d.Remote, func(r model.RemoteNetwork) bool { return slices.Contains(r.Told, addr) })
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
