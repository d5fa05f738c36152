package mesh

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/oracle"
	"nomad-bridge-cni/test/site"
	"nomad-bridge-cni/test/wire"
)

const (
	// A node has five addresses of each family and four host ports, so that both soon pass to other jobs.
	smallRanges   = `{"subnet": "10.64.0.0/24", "nodePrefix": 29}, {"subnet": "fd64::/120", "nodePrefix": 125}`
	firstHostPort = 9000
	mostPerNode   = 4

	// Every party listens here and on lab.Port, to which the host ports lead.
	otherPort = lab.Port + 1

	diskSize = "32m"
)

// member is a node of the model's cluster.
type member struct {
	*site.Node
	host    *party
	subnets []netip.Prefix
	// kind has the keys that choose its backend and driver.
	kind string
	// underPolicy says whether the conflist on its disk names the policy.
	underPolicy bool
	// onDisk is that conflist. inNomad is the one that calls carry, which Nomad read when it last started.
	onDisk, inNomad *lab.Network
	// tenures are the policies that may be in force on it, or lately were.
	tenures []tenure

	agentDown bool
	// disturbed says that something in this step may cost it a packet.
	disturbed bool
	// recovering says that no ADD has succeeded on it since a fault.
	recovering bool
}

// addrs is an IPv4 and an IPv6 address.
type addrs [2]netip.Addr

func parseAddrs(texts ...string) addrs {
	return addrs{netip.MustParseAddr(texts[0]), netip.MustParseAddr(texts[1])}
}

// party is a container, a node's host, or the outsider.
type party struct {
	name    string
	station *wire.Station
	// node is nil for the outsider.
	node *member
	// addrs are those of its link. Only a host has more than one pair, and a gateway.
	addrs   []addrs
	gateway addrs

	// container is nil unless it is one.
	container *lab.Container
	job       oracle.End
	hostPort  int
	// closedSince is the first message that was sent after its DEL or its failed ADD.
	closedSince wire.Number
}

func (p *party) isContainer() bool { return p.container != nil }
func (p *party) isHost() bool      { return p.node != nil && !p.isContainer() }
func (p *party) isClosed() bool    { return p.closedSince != never }

func (p *party) String() string {
	switch {
	case !p.isContainer():
		return p.name
	case p.job.Namespace == "":
		return fmt.Sprintf("%s (unidentified on %s)", p.name, p.node.Name)
	}
	return fmt.Sprintf("%s (%s/%s/%s on %s)", p.name, p.job.Namespace, p.job.Job, p.job.Group, p.node.Name)
}

// buildCluster starts two nodes on one LAN and a third beyond the router, with two containers each.
func (m *model) buildCluster() {
	// Any three of these have both backends and both drivers.
	kinds := []string{
		`"backend": "nftables", "builtin": true`, `"backend": "nftables", "builtin": false`,
		`"backend": "iptables", "builtin": true`, `"backend": "iptables", "builtin": false`,
	}
	order := m.random.Perm(len(kinds))
	routed := order[len(order)-1] % 3 // One of them has no bridge.
	var nodes []*site.Node
	for i, lan := range []site.LAN{site.East, site.East, site.West} {
		n := m.newMember(string(rune('a'+i)), lan, 11+i, fmt.Sprintf(`%s, "routed": %t`, kinds[order[i]], i == routed))
		m.nodes = append(m.nodes, n)
		nodes = append(nodes, n.Node)
	}
	oracle.OneOf(m.random, m.nodes...).addSecondAddress()
	m.publish(oracle.RandomPolicy(m.random, mostRules))
	site.Join(name, nodes...)
	for _, n := range m.nodes {
		n.host.gateway = parseAddrs(n.Gateways(name)...)
	}
	m.addOutsider()
	m.awaitPolicies()
	for _, n := range slices.Concat(m.nodes, m.nodes) {
		m.step("start a job", func() { m.startJob(n, nil) })
	}
	m.saveSnapshot()
}

// newMember plugs in a node whose /run and /var/lib are small enough to fill.
func (m *model) newMember(name string, lan site.LAN, number int, kind string) *member {
	m.Sh(fmt.Sprintf("mkdir -p /run/lab/disks/%[1]s; mount -t tmpfs -o size=%[2]s tmpfs /run/lab/disks/%[1]s", name, diskSize))
	n := &member{Node: m.Node(name, lan, number), kind: kind}
	n.Sh("mount --options-mode ignore -o remount,size=" + diskSize + " /run")
	harden(n.Node)
	n.host = m.newParty(n.Netns, n)
	n.host.addrs = []addrs{parseAddrs(n.V4(), n.V6())}
	m.configure(n, true)
	n.inNomad = n.onDisk
	return n
}

// configure writes the node's conflist, with or without the policy.
func (m *model) configure(n *member, underPolicy bool) {
	keys := []string{n.kind, clusterKey(smallRanges)}
	if underPolicy {
		keys = []string{n.kind, clusterKey(smallRanges, sharedByVar), ownFileKey}
	}
	n.underPolicy = underPolicy
	n.onDisk = m.Network(name, keys...)
	n.Configure(n.onDisk)
}

// addSecondAddress gives the node a floating address of each family.
func (n *member) addSecondAddress() {
	n.addFloating(parseAddrs(n.LAN.V4(100+n.Number), n.LAN.V6(100+n.Number)))
}

func (n *member) addFloating(pair addrs) {
	n.Sh(fmt.Sprintf("ip addr add %s/32 dev eth0; ip addr add %s/128 dev eth0 nodad", pair[0], pair[1]))
	n.host.addrs = append(n.host.addrs, pair)
}

// addOutsider plugs in a machine that is no node, at the address that some random policies name.
// The router gives it a way to the containers' own addresses.
func (m *model) addOutsider() {
	machine := m.Node("outsider", site.West, 2)
	m.outsider = m.newParty(machine.Netns, nil)
	m.outsider.addrs = []addrs{parseAddrs(lab.FarV4, lab.FarV6)}
	for _, n := range m.nodes {
		n.subnets = n.Subnets(name)
		m.routeFromOutside(n)
	}
}

func (m *model) routeFromOutside(n *member) {
	for family, subnet := range n.subnets {
		m.Sh(fmt.Sprintf("ip route replace %s via %s", subnet, n.host.addrs[0][family]))
	}
}

func (m *model) newParty(netns *lab.Netns, n *member) *party {
	station, err := wire.Listen(netns, &m.post.log, lab.Port, otherPort)
	m.Must(err)
	p := &party{name: netns.Name, station: station, node: n, closedSince: never}
	m.post.register(p)
	return p
}

// newContainer makes one of a random job. It listens from before its ADD until after its DEL.
func (m *model) newContainer(n *member, hostPort int) *party {
	m.containersMade++
	container := n.Container(fmt.Sprint("c", m.containersMade), hostPort)
	container.StopServing()
	c := m.newParty(container.Netns, n)
	c.container, c.hostPort, c.job = container, hostPort, oracle.RandomContainer(m.random)
	container.Args = c.job.Args()
	return c
}

// leave notes that nothing may reach a container or come from it any more.
func (m *model) leave(c *party) {
	c.closedSince = m.post.nextNumber()
	m.containers = slices.DeleteFunc(m.containers, func(other *party) bool { return other == c })
	m.leaving = append(m.leaving, c)
}

// removeLeaving destroys their namespaces. As in Nomad, a DEL follows a failed ADD.
func (m *model) removeLeaving() {
	for _, c := range m.leaving {
		if c.container.Result == nil {
			c.node.Del(c.node.inNomad, c.container)
		}
		c.station.Close()
		c.node.Sh("ip netns del " + c.name)
	}
	m.leaving = nil
}

func (m *model) containersOn(n *member) []*party {
	return slices.DeleteFunc(slices.Clone(m.containers), func(c *party) bool { return c.node != n })
}

// describeCluster says what the model expects, for a failure's report.
func (m *model) describeCluster() string {
	var text strings.Builder
	inUse := map[*edition]bool{}
	for _, n := range m.nodes {
		possible := n.policiesSince(m.post.nextNumber())
		fmt.Fprintf(&text, "node %s: %s, at %v and %v, under one of %v\n", n.Name, n.kind, n.host.addrs, n.host.gateway, possible)
		for _, c := range m.containersOn(n) {
			fmt.Fprintf(&text, "  %s at %v, host port %d\n", c, c.addrs, c.hostPort)
		}
		for _, e := range possible {
			inUse[e] = true
		}
	}
	for _, e := range m.editions {
		if inUse[e] {
			fmt.Fprintln(&text, e.text)
		}
	}
	return text.String()
}
