package tables

import (
	"cmp"
	"crypto/sha256"
	"net"
	"net/netip"
	"slices"
	"strconv"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// The sets that every policy has. Those with addresses exist once for each family.
const (
	// setContainers holds the containers' addresses, and setVeths their veths, in both tables.
	setContainers = "containers"
	setVeths      = "plugs"
	// setForged counts for each veth what it has sent in another's name, in both tables.
	setForged = "forged"
)

// The sets of the inet table.
const (
	// setIdentified holds the addresses of the containers whose job is known, on any node.
	setIdentified = "identified"
	// setOrigins binds addresses to the link on which the host's IP layer sees them.
	setOrigins = "origins"
	// setSelf holds the pairs of addresses that belong to one container.
	setSelf = "self"
	// setDenied counts the denied packets of each address, and exists for each direction.
	setDenied = "denied_"
	// setNamespaceOf maps an address to half of its namespace's hash, and setInNamespace
	// holds the same pairs. They exist for each half.
	setNamespaceOf = "namespace_of"
	setInNamespace = "in_namespace"
)

// The sets of the bridge table.
const (
	setMACs = "macs"
	// setSources and setLinkLocal bind addresses to a veth and a MAC.
	setSources   = "sources"
	setLinkLocal = "link_local"
	// setWord pairs an IPv6 address with one of its words, and exists for each word.
	setWord = "word"
)

// namespaceHalves makes the hash 64 bits long, so that no two namespaces share one.
const namespaceHalves = 2

func namespaceHash(job model.Job) [namespaceHalves][]byte {
	sum := sha256.Sum256([]byte(job.Namespace))
	return [namespaceHalves][]byte{sum[:4], sum[4:8]}
}

// addrWords is the length of an IPv6 address, in words of 32 bits.
const addrWords = 4

// ownerOf returns the comment of a member's elements.
func ownerOf(m spec.Member) string {
	if len(m.Veths) == 0 {
		return m.Addrs[0].String()
	}
	return m.Veths[0].Veth
}

// elements is some of the content of a realm's two tables.
type elements struct{ inet, bridge []nft.Element }

// elementsOf returns all that the tables hold of this node's containers. A key may repeat,
// since containers on different bridges may have one MAC.
func elementsOf(x index, members []spec.Member) (all elements) {
	for _, m := range members {
		if len(m.Addrs) == 0 {
			continue
		}
		c := container{Member: m, index: x, owner: ownerOf(m), elements: &all}
		c.jobSets = x.setsOf(m.Job)
		c.addAddrs()
		for _, veth := range m.Veths {
			c.addVeth(veth)
			if veth.Bridge != "" {
				c.addBridgePort(veth)
			}
		}
	}
	return all
}

// container adds the elements of one member.
type container struct {
	spec.Member
	*elements
	index index
	owner string
	// jobSets are the sets of the selectors that match its job.
	jobSets []string
}

func (c container) inInet(set string, key ...[]byte) {
	c.inet = append(c.inet, nft.Element{Set: set, Key: nft.Key(key...), Owner: c.owner})
}

func (c container) inBridge(set string, key ...[]byte) {
	c.bridge = append(c.bridge, nft.Element{Set: set, Key: nft.Key(key...), Owner: c.owner})
}

// isolated reports whether the policy keeps other namespaces away from the container.
func (c container) isolated() bool { return c.index.isolates && c.Job.Identified() }

// addrSets returns the sets of the inet table that hold each of the container's addresses.
func (c container) addrSets() []string {
	sets := slices.Clone(c.jobSets)
	sets = append(sets, setContainers)
	if c.Job.Identified() {
		sets = append(sets, setIdentified, setDenied+spec.Ingress.String(), setDenied+spec.Egress.String())
	}
	return sets
}

func (c container) addAddrs() {
	sets := c.addrSets()
	for _, addr := range c.Addrs {
		f := nft.FamilyOf(addr)
		ip := addr.AsSlice()
		for _, set := range sets {
			c.inInet(f.Set(set), ip)
		}
		for _, own := range c.Addrs {
			if nft.FamilyOf(own) == f {
				c.inInet(f.Set(setSelf), ip, own.AsSlice())
			}
		}
		if !c.isolated() {
			continue
		}
		for i, half := range namespaceHash(c.Job) {
			c.inInet(f.Set(setInNamespace+strconv.Itoa(i)), ip, half)
			mapping := nft.Element{Set: f.Set(setNamespaceOf + strconv.Itoa(i)), Key: nft.Key(ip), Value: nft.Key(half), Owner: c.owner}
			c.inet = append(c.inet, mapping)
		}
	}
}

// addVeth adds what the inet table holds of one veth.
func (c container) addVeth(veth spec.VethPair) {
	c.inInet(setVeths, nft.LinkName(veth.Veth))
	c.inInet(setForged, nft.LinkName(veth.Veth))
	origin := cmp.Or(veth.Bridge, veth.Veth)
	for _, addr := range c.Addrs {
		c.inInet(nft.FamilyOf(addr).Set(setOrigins), nft.LinkName(origin), addr.AsSlice())
	}
}

// addBridgePort adds what the bridge table holds of one veth.
func (c container) addBridgePort(veth spec.VethPair) {
	name := nft.LinkName(veth.Veth)
	c.inBridge(setVeths, name)
	c.inBridge(setForged, name)
	mac, err := net.ParseMAC(veth.MAC)
	if err != nil {
		return // Nothing is bound to the veth, so nothing passes it.
	}
	c.inBridge(setMACs, mac)
	if v6 := slices.DeleteFunc(slices.Clone(c.Addrs), netip.Addr.Is4); len(v6) > 0 {
		c.inBridge(setLinkLocal, name, mac, linkLocal(mac).AsSlice())
		for _, addr := range append(v6, linkLocal(mac)) {
			c.addWords(addr.AsSlice())
		}
	}
	for _, addr := range c.Addrs {
		c.inBridge(nft.FamilyOf(addr).Set(setContainers), addr.AsSlice())
		c.inBridge(nft.FamilyOf(addr).Set(setSources), name, mac, addr.AsSlice())
	}
	for _, d := range spec.Directions() {
		limited := slices.Contains(c.jobSets, c.index.limited[d]) || (d == spec.Ingress && c.isolated())
		if !limited {
			c.inBridge(c.index.multicastSet(d), name)
		}
	}
}

func (c container) addWords(addr []byte) {
	for i := range addrWords {
		c.inBridge(setWord+strconv.Itoa(i), addr, addr[4*i:4*i+4])
	}
}

// gatewayElements puts the gateways among the bridge table's containers, so that an unknown veth
// cannot pose as one.
func gatewayElements(realm spec.Realm) (elements []nft.Element) {
	for _, gateway := range realm.Gateways {
		elements = append(elements, nft.Element{Set: nft.FamilyOf(gateway).Set(setContainers), Key: nft.Key(gateway.AsSlice())})
	}
	return elements
}

// linkLocal returns the address that Linux derives from a MAC.
func linkLocal(mac net.HardwareAddr) netip.Addr {
	return netip.AddrFrom16([16]byte{0xfe, 0x80, 8: mac[0] ^ 2, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]})
}
