package mesh

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"

	"nomad-bridge-cni/pkg/lock"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/oracle"
	"nomad-bridge-cni/test/site"
)

// changeAddresses has nodes get new addresses, with and without their agents. It then moves the floating ones,
// if two nodes share their LAN.
func (m *model) changeAddresses() {
	m.enforceEverywhere()
	lagging := oracle.OneOf(m.random, m.nodes...)
	m.begin(trouble{agentKilled}, lagging)
	m.step("gain an address without the agent", func() { m.gainUntold(lagging) })
	m.end(m.ongoing[0])

	n := oracle.OneOf(m.random, m.nodes...)
	m.stopUsing(n.host.addrs[0])
	m.step("renumber a node", func() { m.renumber(n) })

	from := m.nodes[slices.IndexFunc(m.nodes, func(n *member) bool { return len(n.host.addrs) > 1 })]
	at := slices.IndexFunc(m.nodes, func(n *member) bool { return n != from && n.LAN == from.LAN })
	if at >= 0 {
		m.stopUsing(from.host.addrs[1])
		m.step("move the floating addresses", func() { m.moveFloating(from, m.nodes[at]) })
	}
}

// gainUntold gives a node addresses that it cannot tell the others of, for as long as it takes to try its mapped
// ports there. Its own services are not tried, since for the other nodes those are then outside.
func (m *model) gainUntold(n *member) {
	gained := parseAddrs(n.LAN.V4(200), n.LAN.V6(200))
	change := fmt.Sprintf("ip addr $verb %s/32 dev eth0; ip addr $verb %s/128 dev eth0 nodad preferred_lft 0", gained[0], gained[1])
	n.Sh("verb=add; " + change)
	var paths []path
	for _, server := range m.containers {
		for _, client := range m.containers {
			if server.node == n && client.node != n {
				paths = append(paths, m.pathsThrough(entrance{gained, server.hostPort}, client, server)...)
			}
		}
	}
	burst, _, err := m.fire(paths)
	m.Must(err)
	defer burst.Close()

	// The addresses stay while the ordinary paths are tried, which gives these probes the time to arrive.
	m.probe(m.somePaths())
	burst.Push()
	n.Sh("verb=del; " + change)
	m.forgetNeighbours(gained)
}

// stopUsing keeps the next step's traffic from binding addresses that are about to go.
func (m *model) stopUsing(going addrs) {
	m.probed = slices.DeleteFunc(m.probed, func(p path) bool { return slices.Contains(going[:], p.route.Source) })
}

func (m *model) disturbAll() {
	for _, n := range m.nodes {
		n.disturbed = true
	}
}

func (m *model) renumber(n *member) {
	m.disturbAll()
	m.exposeFlows(n)
	old := n.host.addrs[0]
	n.Number ^= 32
	fresh := parseAddrs(n.V4(), n.V6())
	m.note("%s has %v", n.Name, fresh)
	n.Sh(fmt.Sprintf(`ip addr del %s/24 dev eth0; ip addr del %s/64 dev eth0
		ip addr add %s/24 dev eth0; ip addr add %s/64 dev eth0 nodad
		ip route replace default via %s; ip route replace default via %s`,
		old[0], old[1], fresh[0], fresh[1], n.LAN.V4(site.Router), n.LAN.V6(site.Router)))
	n.host.addrs[0] = fresh
	m.routeFromOutside(n)
	m.awaitKnownAt(n, fresh, true)
}

// moveFloating has the new holder take the addresses before the old one lets go, as VRRP does.
func (m *model) moveFloating(from, to *member) {
	m.disturbAll()
	floating := from.host.addrs[1]
	m.note("from %s to %s", from.Name, to.Name)
	for _, f := range m.flows {
		for _, addr := range floating {
			f.exposed = f.exposed || addr == f.clientAddr || addr == f.seenAs || addr == f.serverAddr
		}
	}
	to.addFloating(floating)
	m.awaitKnownAt(to, floating, true)

	from.Sh(fmt.Sprintf("ip addr del %s/32 dev eth0; ip addr del %s/128 dev eth0", floating[0], floating[1]))
	from.host.addrs = from.host.addrs[:1]
	// This stands in for the new holder's announcement.
	m.forgetNeighbours(floating)
	m.awaitKnownAt(from, floating, false)
}

func (m *model) forgetNeighbours(pair addrs) {
	forget := fmt.Sprintf("ip neigh flush to %s; ip neigh flush to %s", pair[0], pair[1])
	m.Sh(forget)
	for _, n := range m.nodes {
		n.Sh(forget)
	}
}

// awaitKnownAt waits until every other node has in force that a node has some addresses, or that it has not.
func (m *model) awaitKnownAt(n *member, pair addrs, has bool) {
	for _, peer := range m.nodes {
		if peer == n {
			continue
		}
		m.await(func() error {
			known, err := m.recordOf(n, peer)
			for _, addr := range pair {
				// Only a node that lists its containers tells its further addresses.
				isTold := known.Lists || pair == n.host.addrs[0]
				if err == nil && isTold && known.has(addr) != has {
					return fmt.Errorf("%s knows %s as %+v", peer.Name, n.Name, known)
				}
			}
			return err
		})
	}
}

// storedPeer is an item of peers.json.
type storedPeer struct {
	Name       string
	Lists      bool
	Addrs      []netip.Prefix
	OtherAddrs []netip.Addr
}

func (p storedPeer) has(addr netip.Addr) bool {
	return slices.Contains(p.OtherAddrs, addr) || slices.ContainsFunc(p.Addrs, func(own netip.Prefix) bool { return own.Addr() == addr })
}

// recordOf returns what a peer has stored of a node. The kernel agrees with that while the host lock is free.
func (m *model) recordOf(n, peer *member) (storedPeer, error) {
	held, err := lock.Acquire(m.T.Context(), peer.Path(lab.HostLock))
	if err != nil {
		return storedPeer{}, err
	}
	defer held.Release()
	data, err := os.ReadFile(peer.Path("/var/lib/nomad-bridge-cni/cluster/networks/" + name + "/peers.json"))
	if err != nil {
		return storedPeer{}, err
	}
	var stored struct{ Peers []storedPeer }
	err = json.Unmarshal(data, &stored)
	for _, p := range stored.Peers {
		if p.Name == n.Name {
			return p, nil
		}
	}
	return storedPeer{}, errors.Join(err, fmt.Errorf("%s does not know %s", peer.Name, n.Name))
}

// storeHasEveryNode returns an error unless the server has each node's claim, and no other.
func (m *model) storeHasEveryNode() error {
	variables := m.variables()
	for _, n := range m.nodes {
		subnet := strings.ReplaceAll(n.subnets[0].Addr().String(), ".", "-")
		if !strings.Contains(variables, "/"+subnet+" ") || strings.Count(variables, "/nodes/") != len(m.nodes) {
			return fmt.Errorf("the server lacks the claim of %s, or has one too many:\n%s", n.Name, variables)
		}
	}
	return nil
}
