package policytables

import (
	"crypto/sha256"
	"encoding/hex"
	"math"
	"net"
	"net/netip"
	"slices"
	"strconv"

	"nomad-bridge-cni/internal/firewall/nftables"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/policy"
)

// The sets that every policy has. Those with addresses exist once for each family.
const (
	// In both tables: addresses, and veths.
	setContainers = "containers"
	setPlugs      = "plugs"

	// setForged counts for each veth what it sent in another's name.
	setForged = "forged"

	// In the inet table.
	setIdentified = "identified"
	// setOrigins binds addresses to the link on which the host's IP layer sees them.
	setOrigins = "origins"
	setSelf    = "self"
	// setDenied counts for each address, and exists for each direction.
	setDenied = "denied_"
	// setNamespaceOf maps an address to half of its namespace's hash, and setInNamespace
	// holds the same pairs.
	setNamespaceOf = "namespace_of"
	setInNamespace = "in_namespace"

	// In the bridge table.
	setMACs = "macs"
	// setSources and setLinkLocal bind addresses to a veth and a MAC.
	setSources   = "sources"
	setLinkLocal = "link_local"
	// setWord pairs an IPv6 address with one of its words, and exists for each.
	setWord = "word"
)

// namespaceHalves makes the hash 64 bits long, which no two namespaces share.
const namespaceHalves = 2

// addrWords is the length of an IPv6 address, in words of 32 bits.
const addrWords = 4

// group is the containers that any of some selectors picks.
type group struct {
	selectors []policy.Selector
	name      string
}

func (g *group) has(job model.Job) bool {
	for i := range g.selectors {
		if g.selectors[i].Matches(job) {
			return true
		}
	}
	return false
}

// set names the group by its selectors, so that a set's members never change with
// the policy.
func (g *group) set() string {
	if g.name == "" {
		var text []byte
		for _, s := range g.selectors {
			for _, part := range [...]string{s.Namespace, s.Job, s.Group} {
				text = append(append(strconv.AppendInt(text, int64(len(part)), 10), ':'), part...)
			}
		}
		g.name = "jobs_" + shortHash(string(text))
	}
	return g.name
}

func shortHash(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:8])
}

// grant is one peer of one entry.
type grant struct {
	subject *group
	peer    *policy.Peer
	// peers is set for a JobPeer.
	peers *group
	ports policy.Ports
}

// bucket is some grants, which a packet skips unless it is for one of subjects.
type bucket struct {
	subjects *group
	grants   []grant
}

// layout is a policy cut into sets and chains. It does not depend on the containers.
type layout struct {
	*policy.Policy
	groups  []*group
	limited [2]*group
	// buckets holds the grants by direction and by kind of peer.
	buckets [2][policy.HostPeer + 1][]bucket
}

func layOut(p *policy.Policy) *layout {
	l := &layout{Policy: p}
	single := make(map[policy.Selector]*group, 2*len(p.Rules))
	groupOf := func(selectors ...policy.Selector) *group {
		if len(selectors) == 1 && single[selectors[0]] != nil {
			return single[selectors[0]]
		}
		g := &group{selectors: selectors}
		if l.groups = append(l.groups, g); len(selectors) == 1 {
			single[selectors[0]] = g
		}
		return g
	}
	for _, d := range policy.Directions() {
		var limited []policy.Selector
		var grants [policy.HostPeer + 1][]grant
		for i := range p.Rules {
			rule := &p.Rules[i]
			if rule.Limits(d) {
				limited = append(limited, rule.Select)
			}
			for _, entry := range rule.Entries[d] {
				for j := range entry.Peers {
					g := grant{subject: groupOf(rule.Select), peer: &entry.Peers[j], ports: entry.Ports}
					if g.peer.Kind == policy.JobPeer {
						g.peers = groupOf(g.peer.Selector)
					}
					grants[g.peer.Kind] = append(grants[g.peer.Kind], g)
				}
			}
		}
		l.limited[d] = groupOf(limited...)
		for kind, list := range grants {
			// With this size a packet meets as many buckets as it does grants in one.
			size := max(8, int(math.Sqrt(float64(len(list)))))
			for part := range slices.Chunk(list, size) {
				subjects := make([]policy.Selector, len(part))
				for i, g := range part {
					subjects[i] = g.subject.selectors[0]
				}
				l.buckets[d][kind] = append(l.buckets[d][kind], bucket{groupOf(slices.Compact(subjects)...), part})
			}
		}
	}
	return l
}

// multicastSet names the set of the veths that nothing limits in a direction.
func (l *layout) multicastSet(d policy.Direction) string {
	return "open_" + d.String() + "_" + shortHash(l.limited[d].set()+strconv.FormatBool(l.IsolateNamespaces))
}

// ownerOf returns the comment of a member's elements.
func ownerOf(m model.Member) string {
	if len(m.Plugs) == 0 {
		return m.Addrs[0].String()
	}
	return m.Plugs[0].Veth
}

// elements is the content of a domain's two tables.
type elements struct{ inet, bridge []nftables.Element }

// add adds all that the tables hold of one container.
func (e *elements) add(l *layout, m model.Member) {
	if len(m.Addrs) == 0 {
		return
	}
	owner := ownerOf(m)
	inet := func(set string, parts ...[]byte) {
		e.inet = append(e.inet, nftables.Element{Set: set, Key: key(parts...), Owner: owner})
	}
	var sets []string
	for _, g := range l.groups {
		if g.has(m.Job) && !slices.Contains(sets, g.set()) {
			sets = append(sets, g.set())
		}
	}
	if sets = append(sets, setContainers); m.Job.Identified() {
		sets = append(sets, setIdentified, setDenied+policy.Ingress.String(), setDenied+policy.Egress.String())
	}
	for _, addr := range m.Addrs {
		f, ip := familyOf(addr), addr.AsSlice()
		for _, set := range sets {
			inet(f.set(set), ip)
		}
		for _, own := range m.Addrs {
			if familyOf(own) == f {
				inet(f.set(setSelf), ip, own.AsSlice())
			}
		}
		if l.IsolateNamespaces && m.Job.Identified() {
			sum := sha256.Sum256([]byte(m.Job.Namespace))
			for i := range namespaceHalves {
				half := sum[4*i : 4*i+4]
				inet(f.set(setInNamespace+strconv.Itoa(i)), ip, half)
				inet(f.set(setNamespaceOf+strconv.Itoa(i)), ip)
				e.inet[len(e.inet)-1].Value = string(half)
			}
		}
	}
	for _, plug := range m.Plugs {
		origin := plug.Bridge
		inet(setPlugs, linkName(plug.Veth))
		inet(setForged, linkName(plug.Veth))
		if origin == "" {
			origin = plug.Veth
		} else {
			e.addPort(l, m, plug)
		}
		for _, addr := range m.Addrs {
			inet(familyOf(addr).set(setOrigins), linkName(origin), addr.AsSlice())
		}
	}
}

// addPort adds what the bridge table holds of one veth.
func (e *elements) addPort(l *layout, m model.Member, plug model.Plug) {
	bridge := func(set string, parts ...[]byte) {
		e.bridge = append(e.bridge, nftables.Element{Set: set, Key: key(parts...), Owner: ownerOf(m)})
	}
	veth := linkName(plug.Veth)
	bridge(setPlugs, veth)
	bridge(setForged, veth)
	mac, err := net.ParseMAC(plug.MAC)
	if err != nil {
		return // nothing is bound to the veth, so nothing passes it
	}
	bridge(setMACs, mac)
	if v6 := slices.DeleteFunc(slices.Clone(m.Addrs), netip.Addr.Is4); len(v6) > 0 {
		bridge(setLinkLocal, veth, mac, linkLocal(mac).AsSlice())
		for _, addr := range append(v6, linkLocal(mac)) {
			for i := range addrWords {
				bridge(setWord+strconv.Itoa(i), addr.AsSlice(), addr.AsSlice()[4*i:4*i+4])
			}
		}
	}
	for _, addr := range m.Addrs {
		bridge(familyOf(addr).set(setContainers), addr.AsSlice())
		bridge(familyOf(addr).set(setSources), veth, mac, addr.AsSlice())
	}
	isolated := l.IsolateNamespaces && m.Job.Identified()
	for _, d := range policy.Directions() {
		if !l.limited[d].has(m.Job) && (d == policy.Egress || !isolated) {
			bridge(l.multicastSet(d), veth)
		}
	}
}

func elementsOf(l *layout, members []model.Member) (e elements) {
	for _, m := range members {
		e.add(l, m)
	}
	return elements{distinct(e.inet), distinct(e.bridge)}
}

// distinct keeps the first element of each key. Containers on different bridges may
// have one MAC.
func distinct(list []nftables.Element) []nftables.Element {
	seen := make(map[[2]string]bool, len(list))
	return slices.DeleteFunc(list, func(e nftables.Element) bool {
		repeated := seen[[2]string{e.Set, e.Key}]
		seen[[2]string{e.Set, e.Key}] = true
		return repeated
	})
}
