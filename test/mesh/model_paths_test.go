package mesh

import (
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/oracle"
	"nomad-bridge-cni/test/wire"
)

// path is one way to make a connection.
type path struct {
	connection
	route wire.Route
	// offered says that only a policy or a fault may close it.
	offered bool
}

func (p path) String() string {
	text := fmt.Sprintf("%s from %s at %s to %s through %s", p.protocol, p.client, p.clientAddr, p.server, p.route.To)
	if p.route.ListeningPort != 0 {
		text += fmt.Sprint(", from its listening port ", p.route.ListeningPort)
	}
	return text
}

func (p path) isMapped() bool { return int(p.route.To.Port()) == p.server.hostPort }

// isGossip reports whether it leads from the port on which its client listens to the same port of its
// server. If both ends send so, either can be the other's client.
func (p path) isGossip() bool { return p.route.ListeningPort == p.port }

// entrance is a pair of addresses at which a server can be reached.
type entrance struct {
	addrs addrs
	// hostPort is 0 unless it is a mapped port.
	hostPort int
}

func (p *party) entrances() (all []entrance) {
	for _, pair := range p.addrs {
		all = append(all, entrance{addrs: pair})
	}
	if p.isHost() {
		all = append(all, entrance{addrs: p.gateway})
	}
	if p.isContainer() {
		for _, pair := range append(slices.Clone(p.node.host.addrs), p.node.host.gateway) {
			all = append(all, entrance{pair, p.hostPort})
		}
	}
	return all
}

// allPaths returns every path to or from a container, in both families and protocols.
func (m *model) allPaths() []path { return slices.Concat(m.pathsByEntrance()...) }

// somePaths returns one path for each client and entrance. It adds the gossip of one family, so
// that both ends of a pair send.
func (m *model) somePaths() (some []path) {
	ipv4 := m.chance.IntN(2) == 0
	for _, paths := range m.pathsByEntrance() {
		some = append(some, oracle.OneOf(m.chance, paths...))
		for _, p := range paths {
			if p.isGossip() && !p.isMapped() && p.serverAddr.Is4() == ipv4 {
				some = append(some, p)
			}
		}
	}
	return some
}

func (m *model) pathsByEntrance() (groups [][]path) {
	parties := slices.Concat(m.containers, m.leaving, []*party{m.outsider})
	for _, n := range m.nodes {
		parties = append(parties, n.host)
	}
	for _, server := range parties {
		for _, e := range server.entrances() {
			for _, client := range parties {
				isLoopback := client == server && e.hostPort == 0
				if !isLoopback && (client.isContainer() || server.isContainer()) {
					groups = append(groups, m.pathsThrough(e, client, server))
				}
			}
		}
	}
	return groups
}

func (m *model) pathsThrough(e entrance, client, server *party) (paths []path) {
	for family := range e.addrs {
		for _, protocol := range []lab.Protocol{lab.TCP, lab.UDP} {
			paths = append(paths, m.newPath(e, client, server, family, protocol))
		}
		if client.isContainer() && server.isContainer() && client != server {
			gossip := m.newPath(e, client, server, family, lab.UDP)
			gossip.port, gossip.route.ListeningPort = lab.Port, lab.Port
			if e.hostPort == 0 {
				gossip.route.To = netip.AddrPortFrom(gossip.serverAddr, lab.Port)
			}
			paths = append(paths, gossip)
		}
	}
	return paths
}

// newPath leaves to chance which port of the server it leads to, and which of its addresses a host uses.
func (m *model) newPath(e entrance, client, server *party, family int, protocol lab.Protocol) path {
	c := connection{client: client, server: server, serverAddr: e.addrs[family], protocol: protocol, port: lab.Port}
	dialled := e.hostPort
	if dialled == 0 {
		c.port = oracle.OneOf(m.chance, lab.Port, otherPort)
		dialled = c.port
	}
	route := wire.Route{From: client.station, Protocol: protocol, To: netip.AddrPortFrom(c.serverAddr, uint16(dialled))}

	inRange := server.isContainer() && (e.hostPort == 0 || e.addrs == server.node.host.gateway)
	switch {
	case client.isHost() && inRange:
		c.clientAddr = client.gateway[family]
	case client.isHost():
		c.clientAddr = oracle.OneOf(m.chance, client.addrs...)[family]
		route.Source = c.clientAddr
	case len(client.addrs) > 0: // A container whose ADD has failed has none.
		c.clientAddr = client.addrs[0][family]
	}
	// The cluster's range is closed to the outsider, whatever the policy says.
	fromOutside := client == m.outsider && inRange
	return path{connection: c, route: route, offered: !fromOutside && !client.isClosed() && !server.isClosed()}
}

// mustWork reports whether the path is allowed and no fault is in its way.
func (m *model) mustWork(p path) bool {
	if !p.offered || slices.ContainsFunc(p.nodes(), func(n *member) bool { return !m.sound(n) }) {
		return false
	}
	now := m.post.nextNumber()
	// Gossip cannot be told from the replies in a forbidden flow of the other direction.
	if p.isGossip() && p.reversed(p.port).verdictSince(now) != allowedByAll {
		return false
	}
	return p.verdictSince(now) == allowedByAll
}
