package integration

import (
	"fmt"
	"net/netip"
	"os"
	"slices"

	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	product "nomad-bridge-cni/internal/model"
	ports "nomad-bridge-cni/pkg/portmap"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/oracle"
)

// These are the edits of TestFastPathEqualsTheFullComparison. They draw from few values, so that
// containers share jobs, ports and MACs, and the two meshes share peers.

// shuffledEdits returns one round, which tries each edit a fixed number of times.
func (w *walk) shuffledEdits() (edits []func() editKind) {
	for _, e := range []struct {
		times int
		edit  func() editKind
	}{
		{5, w.add}, {3, w.addWithSharedPort}, {2, w.addWithSharedMAC}, {1, w.addAtRefusedPort}, {2, w.repeatAdd},
		{4, w.del}, {3, w.delSharing}, {1, w.delWithLostFile}, {1, w.editNetwork}, {1, w.editPolicy},
		{3, w.join}, {1, w.joinOtherMesh}, {1, w.leave}, {2, w.changePeer}, {1, w.confirm}, {4, w.editLists},
	} {
		edits = append(edits, slices.Repeat([]func() editKind{e.edit}, e.times)...)
	}
	w.random.Shuffle(len(edits), func(i, j int) { edits[i], edits[j] = edits[j], edits[i] })
	return edits
}

// secondAddr is another address of the host, at which a port can be mapped a second time.
const secondAddr = "192.0.2.11"

// walkNetwork is a network, and its present conflist.
type walkNetwork struct {
	*lab.Network
	name string
	keys []string
	// bindsMACs says that the network is a bridge under the policy.
	bindsMACs    bool
	refusesPorts bool
}

// furnish starts the walk on a host with networks of each kind, peers and containers.
func (w *walk) furnish() {
	h := w.h
	routingLAN(h)
	h.Sh("ip addr add " + secondAddr + "/24 dev uplink0; ip addr add " + lab.HostV6 + "/64 dev uplink0 nodad")
	w.writePolicy()
	const ptp = `{"type": "ptp", "ipMasq": true, "ipam": {"type": "host-local", "subnet": "10.3.0.0/24"}}`
	w.networks = []*walkNetwork{
		{name: "dual", bindsMACs: true, keys: []string{builtin, lab.PolicyKey, `"bridge": "br1", "subnets": ["10.1.0.0/24", "fd00:1::/64"]`}},
		{name: "plain", refusesPorts: true, keys: []string{builtin, `"bridge": "br2", "subnets": ["10.2.0.0/24"], "portConflict": "refuse"`}},
		{name: "routed", keys: []string{lab.PolicyKey, delegates(ptp, portmap)}},
	}
	w.addMesh("east", 64, true)
	w.addMesh("west", 65, false)
	for _, n := range w.networks {
		w.writeConflist(n)
		w.step(func() editKind {
			w.attach(w.newContainer(n))
			return networkEdit
		})
	}
	for range 3 {
		w.step(w.join)
	}
}

func (w *walk) writeConflist(n *walkNetwork, more ...string) {
	n.Network = w.h.Network(n.name, slices.Concat(n.keys, more, []string{lab.DebugKeys})...)
}

func (w *walk) oneIn(n int) bool { return w.random.IntN(n) == 0 }

// writePolicy draws rules whose selectors match several of the jobs.
func (w *walk) writePolicy() { w.h.WritePolicy(oracle.RandomPolicy(w.random, 4).String()) }

// editPolicy has a new policy taken by the next ADD under it.
func (w *walk) editPolicy() editKind {
	w.writePolicy()
	w.attach(w.newContainer(w.networks[0]))
	return policyEdit
}

// editNetwork leaves the network's running containers with copies of an earlier conflist.
func (w *walk) editNetwork() editKind {
	n := oracle.OneOf(w.random, w.networks...)
	key := oracle.OneOf(w.random, openIngress, `"ingress": "published"`, `"allowFrom": ["192.0.2.0/24"]`, `"noMasquerade": ["10.200.0.0/16"]`)
	w.writeConflist(n, key)
	w.tell("%s gets %s", n.name, key)
	w.attach(w.newContainer(n))
	return networkEdit
}

// walkContainer is a container, and what it has asked for.
type walkContainer struct {
	*lab.Container
	network *walkNetwork
	// mac is empty for a random one.
	mac string
}

func (c *walkContainer) String() string {
	return fmt.Sprintf("%s on %s, ports %v, args %v", c.ID, c.network.name, c.Mappings, c.Args)
}

// newContainer returns one with a random job, and up to two ports that no other has.
func (w *walk) newContainer(n *walkNetwork) *walkContainer {
	w.serial++
	c := &lab.Container{ID: fmt.Sprint("c", w.serial), IfName: "eth0", Args: oracle.RandomContainer(w.random).Args()}
	if len(w.spare) == 0 {
		w.spare = append(w.spare, w.h.NewNetns(c.ID))
	}
	c.Netns = w.spare[0]
	w.spare = w.spare[1:]
	for i := range w.random.IntN(3) {
		c.Mappings = append(c.Mappings, w.mappingsOf(10000+2*w.serial+i)...)
	}
	return &walkContainer{Container: c, network: n}
}

// mappingsOf maps a port at all of the host's addresses, at one, or at two.
func (w *walk) mappingsOf(port int) (mappings []lab.Mapping) {
	for _, addr := range oracle.OneOf(w.random, []string{""}, []string{lab.HostV4}, []string{secondAddr}, []string{lab.HostV4, secondAddr}) {
		protocol := oracle.OneOf(w.random, "tcp", "tcp", "udp")
		mappings = append(mappings, lab.Mapping{HostPort: port, ContainerPort: lab.Port, Protocol: protocol, HostIP: addr})
	}
	return mappings
}

// attach sends an ADD, and reports whether it has succeeded. The guards must refuse just what they
// would if they saw every container, although the fast path shows them only a sample.
func (w *walk) attach(c *walkContainer) bool {
	w.tell("ADD %s", c)
	_, err := c.network.Call("ADD", c.Container).Run()
	switch {
	case c.network.refusesPorts && w.anyOther(c, c.takesPortOf):
		w.h.Refused(err, codePortTaken)
	case w.anyOther(c, func(other *walkContainer) bool { return c.sharesMAC(other) && c.network == other.network }):
		w.h.Refused(err, codeEnvironment, "MAC")
	default:
		w.h.Must(err)
		w.running = append(w.running, c)
		return true
	}
	w.spare = append(w.spare, c.Netns)
	return false
}

func (w *walk) anyOther(c *walkContainer, match func(*walkContainer) bool) bool {
	return slices.ContainsFunc(w.running, func(other *walkContainer) bool { return other != c && match(other) })
}

func (c *walkContainer) sharesMAC(other *walkContainer) bool {
	return c.mac != "" && c.mac == other.mac
}

// takesPortOf reports whether some packet would match a mapping of each.
func (c *walkContainer) takesPortOf(other *walkContainer) bool {
	return c.hasMappingLike(other, func(a, b lab.Mapping) bool { return a.HostIP == b.HostIP || a.HostIP == "" || b.HostIP == "" })
}

// hasMappingLike reports whether the two have mappings of one port and protocol that match.
func (c *walkContainer) hasMappingLike(other *walkContainer, match func(a, b lab.Mapping) bool) bool {
	for _, a := range c.Mappings {
		for _, b := range other.Mappings {
			if a.HostPort == b.HostPort && a.Protocol == b.Protocol && match(a, b) {
				return true
			}
		}
	}
	return false
}

// shares reports whether another container has c's MAC, or one of its ports at any address.
func (w *walk) shares(c *walkContainer) bool {
	return w.anyOther(c, func(other *walkContainer) bool {
		return c.sharesMAC(other) || c.hasMappingLike(other, func(_, _ lab.Mapping) bool { return true })
	})
}

func (w *walk) addAndName(c *walkContainer) editKind {
	switch attached := w.attach(c); {
	case !attached:
		return refusedAdd
	case w.shares(c):
		return sharingAdd
	}
	return plainAdd
}

func (w *walk) add() editKind {
	return w.addAndName(w.newContainer(oracle.OneOf(w.random, w.networks...)))
}

func (w *walk) addWithSharedPort() editKind {
	c := w.newContainer(oracle.OneOf(w.random, w.networks...))
	c.Mappings = append(c.Mappings, w.mappingsOf(8080)...)
	return w.addAndName(c)
}

// addWithSharedMAC gives one element of the policy's tables an owner on each of several bridges.
func (w *walk) addWithSharedMAC() editKind {
	bridges := slices.DeleteFunc(slices.Clone(w.networks), func(n *walkNetwork) bool { return !n.bindsMACs })
	c := w.newContainer(oracle.OneOf(w.random, bridges...))
	c.mac = "02:00:00:00:00:0a"
	c.Args = append(c.Args, [2]string{"MAC", c.mac})
	return w.addAndName(c)
}

func (w *walk) addAtRefusedPort() editKind {
	holder := w.pickRunning(func(c *walkContainer) bool { return len(c.Mappings) > 0 })
	if holder == nil {
		return nothingToEdit
	}
	c := w.newContainer(w.networks[slices.IndexFunc(w.networks, func(n *walkNetwork) bool { return n.refusesPorts })])
	c.Mappings = append(c.Mappings, holder.Mappings[0])
	return w.addAndName(c)
}

// pickRunning returns one of the containers that match, or nil.
func (w *walk) pickRunning(match func(*walkContainer) bool) *walkContainer {
	matching := slices.DeleteFunc(slices.Clone(w.running), func(c *walkContainer) bool { return !match(c) })
	if len(matching) == 0 {
		return nil
	}
	return oracle.OneOf(w.random, matching...)
}

// repeatAdd makes a container the newest, which gives it the ports that it shares.
func (w *walk) repeatAdd() editKind {
	c := w.pickRunning(func(c *walkContainer) bool { return !c.network.refusesPorts })
	if c == nil {
		return nothingToEdit
	}
	w.tell("ADD again %s", c)
	c.network.Call("ADD", c.Container).Must()
	return repeatedAdd
}

func (w *walk) del() editKind {
	return w.detach(w.pickRunning(func(c *walkContainer) bool { return !w.shares(c) }), plainDel)
}

func (w *walk) delSharing() editKind { return w.detach(w.pickRunning(w.shares), sharingDel) }

// delWithLostFile picks a network that keeps a container, whose copy then stands in for the file.
func (w *walk) delWithLostFile() editKind {
	c := w.pickRunning(func(c *walkContainer) bool {
		return w.anyOther(c, func(other *walkContainer) bool { return other.network == c.network })
	})
	if c != nil {
		w.h.Must(os.Remove(lab.StateDir + "/networks/" + c.network.name + ".json"))
	}
	return w.detach(c, lostFileDel)
}

// detach sends the DEL of c, which may be nil.
func (w *walk) detach(c *walkContainer, kind editKind) editKind {
	if c == nil {
		return nothingToEdit
	}
	w.tell("DEL %s", c)
	c.network.Call("DEL", c.Container).Must()
	w.running = slices.DeleteFunc(w.running, func(other *walkContainer) bool { return other == c })
	w.spare = append(w.spare, c.Netns)
	return kind
}

// walkMesh is a cluster network as the agent would have it. Its peers exist only in the ledger.
type walkMesh struct{ topology.Mesh }

// addMesh makes this node the first of a cluster network under the policy, in 10.number.0.0/16.
func (w *walk) addMesh(name string, number int, dual bool) {
	m := &walkMesh{}
	m.Network = name
	m.Interface = lab.Uplink
	m.Cluster = topology.Cluster{Tunnel: topology.TunnelAuto, VNI: uint32(number), Port: 4789}
	m.Ranges = []topology.Range{{Subnet: netip.MustParsePrefix(fmt.Sprintf("10.%d.0.0/16", number)), NodePrefix: 24}}
	ranges := fmt.Sprintf(`{"subnet": "%s", "nodePrefix": 24}`, m.Ranges[0].Subnet)
	if dual {
		m.Ranges = append(m.Ranges, topology.Range{Subnet: netip.MustParsePrefix(fmt.Sprintf("fd00:%d::/48", number)), NodePrefix: 64})
		ranges += fmt.Sprintf(`, {"subnet": "%s", "nodePrefix": 64}`, m.Ranges[1].Subnet)
	}
	addrs := []netip.Prefix{netip.MustParsePrefix(lab.HostV4 + "/24"), netip.MustParsePrefix(lab.HostV6 + "/64")}
	m.Self = topology.Node{ID: "self", Name: "self", Subnets: m.SubnetsAt(0), Addrs: addrs, MTU: 1500}
	w.h.Must(w.handle().Store.Create())
	w.updateMesh(&m.Mesh, nil)

	w.meshes = append(w.meshes, m)
	answerForAgent(w.h, name)
	keys := []string{builtin, lab.PolicyKey, `"cluster": {"ranges": [` + ranges + `]}`}
	w.networks = append(w.networks, &walkNetwork{name: name, bindsMACs: true, keys: keys})
}

// updateMesh does what the agent does with news from the other nodes.
func (w *walk) updateMesh(m *topology.Mesh, lists []topology.PeerContainers) {
	_, err := cluster.Update(w.h.T.Context(), w.handle(), m, lists)
	w.h.Must(err)
}

// join adds a peer on this node's link, or one that needs the tunnel.
func (w *walk) join() editKind {
	w.serial++
	host := 100 + w.serial%150
	addrs := []netip.Prefix{netip.MustParsePrefix(fmt.Sprintf("%s.%d/24", oracle.OneOf(w.random, "192.0.2", "198.51.100"), host))}
	if w.oneIn(2) {
		addrs = append(addrs, netip.MustParsePrefix(fmt.Sprintf("2001:db8:1::%d/64", host)))
	}
	w.addPeer(oracle.OneOf(w.random, w.meshes...), addrs)
	return peerJoin
}

// joinOtherMesh gives the policy's element for a node an owner in each mesh.
func (w *walk) joinOtherMesh() editKind {
	first := w.random.IntN(2)
	from, to := w.meshes[first], w.meshes[1-first]
	if len(from.Peers) == 0 {
		return nothingToEdit
	}
	w.serial++
	w.addPeer(to, oracle.OneOf(w.random, from.Peers...).Addrs)
	return sharingJoin
}

// addPeer takes the first free subnets, which may have been those of a peer that has left.
func (w *walk) addPeer(m *walkMesh, addrs []netip.Prefix) {
	at := 0
	for at < len(m.Peers) && slices.Equal(m.Peers[at].Subnets, m.SubnetsAt(at+1)) {
		at++
	}
	id := fmt.Sprint("node", w.serial)
	peer := topology.Node{ID: id, Name: id, Subnets: m.SubnetsAt(at + 1), Addrs: addrs, MTU: 1500}
	if !w.oneIn(4) { // The rest have release 1.1.0.
		peer.Release, peer.Lists = "2.0.0", true
	}
	if peer.Lists && w.oneIn(3) {
		peer.OtherAddrs = []netip.Addr{netip.MustParseAddr("203.0.113.1")} // It may have been only another's until now.
	}
	m.Peers = slices.Insert(m.Peers, at, peer)
	var lists []topology.PeerContainers
	if !w.oneIn(6) { // A list that is missing is like one whose file is lost.
		lists = append(lists, w.listOf(m, peer))
	}
	w.tell("%v joins %s with %v", peer, m.Network, lists)
	w.updateMesh(&m.Mesh, lists)
}

func (w *walk) leave() editKind {
	m := oracle.OneOf(w.random, w.meshes...)
	if len(m.Peers) == 0 {
		return nothingToEdit
	}
	at := w.random.IntN(len(m.Peers))
	w.tell("%v leaves %s", m.Peers[at], m.Network)
	m.Peers = slices.Delete(m.Peers, at, at+1)
	w.updateMesh(&m.Mesh, nil)
	return peerLeave
}

// changePeer moves a peer to another address, or has it gain or lose one that others may have.
func (w *walk) changePeer() editKind {
	m := oracle.OneOf(w.random, w.meshes...)
	if len(m.Peers) == 0 {
		return nothingToEdit
	}
	w.serial++
	peer := &m.Peers[w.random.IntN(len(m.Peers))]
	switch {
	case !peer.Lists || w.oneIn(2):
		peer.Addrs = []netip.Prefix{netip.MustParsePrefix(fmt.Sprintf("198.51.100.%d/24", 100+w.serial%150))}
	case peer.OtherAddrs == nil:
		peer.OtherAddrs = []netip.Addr{netip.MustParseAddr("203.0.113.1")}
	default:
		peer.OtherAddrs = nil
	}
	list := w.listOf(m, *peer)
	w.tell("%v has changed in %s, with %v", *peer, m.Network, list)
	w.updateMesh(&m.Mesh, []topology.PeerContainers{list})
	return peerChange
}

// confirm has the peers that were unaware of this node confirm it, and the others become unaware.
func (w *walk) confirm() editKind {
	m := oracle.OneOf(w.random, w.meshes...)
	if len(m.Peers) == 0 {
		return nothingToEdit
	}
	var unaware []netip.Prefix
	for _, peer := range m.Peers {
		if !slices.Contains(m.Awareness.Unaware, peer.Subnets[0]) {
			unaware = append(unaware, peer.Subnets[0])
		}
	}
	m.Awareness.Unaware = unaware
	w.tell("%v are unaware in %s", unaware, m.Network)
	w.updateMesh(&m.Mesh, nil)
	return peersConfirm
}

// editLists has up to two peers start and stop containers, and give addresses to other jobs.
func (w *walk) editLists() editKind {
	m := oracle.OneOf(w.random, w.meshes...)
	var lists []topology.PeerContainers
	for _, at := range w.random.Perm(len(m.Peers))[:min(2, len(m.Peers))] {
		lists = append(lists, w.listOf(m, m.Peers[at]))
	}
	if len(lists) == 0 {
		return nothingToEdit
	}
	w.tell("new lists: %v", lists)
	w.updateMesh(nil, lists)
	return listEdit
}

func (w *walk) listOf(m *walkMesh, peer topology.Node) topology.PeerContainers {
	list := topology.PeerContainers{Network: m.Network, Node: peer.ID, Subnets: peer.Subnets}
	list.Containers = w.containersIn(peer.Subnets, 4)
	for i, c := range list.Containers {
		at := oracle.OneOf(w.random, netip.IPv4Unspecified(), peer.Addrs[0].Addr())
		list.Ports = append(list.Ports, product.MappedPort{
			Protocol: oracle.OneOf(w.random, ports.TCP, ports.UDP),
			At:       netip.AddrPortFrom(at, uint16(8080+i)),
			To:       netip.AddrPortFrom(c.Addrs[0], lab.Port),
		})
	}
	return list
}

// containersIn gives random jobs to some of the first addresses after the gateway.
func (w *walk) containersIn(subnets []netip.Prefix, most int) (containers []product.Container) {
	var addrs []netip.Addr
	for _, subnet := range subnets {
		addrs = append(addrs, subnet.Addr().Next())
	}
	for range most {
		addrs = slices.Clone(addrs)
		for i := range addrs {
			addrs[i] = addrs[i].Next()
		}
		if !w.oneIn(3) {
			end := oracle.RandomContainer(w.random)
			containers = append(containers, product.Container{Addrs: addrs, Job: product.Job{Namespace: end.Namespace, ID: end.Job, Group: end.Group}})
		}
	}
	return containers
}
