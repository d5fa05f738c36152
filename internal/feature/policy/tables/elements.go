package tables

import (
	"crypto/sha256"
	"net"
	"net/netip"
	"slices"
	"strconv"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/host/firewall/nftables"
	"nomad-bridge-cni/internal/host/firewall/nftexpr"
	"nomad-bridge-cni/internal/model"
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

func namespaceHash(job model.Job) [namespaceHalves][]byte {
	sum := sha256.Sum256([]byte(job.Namespace))
	return [namespaceHalves][]byte{sum[:4], sum[4:8]}
}

// addrWords is the length of an IPv6 address, in words of 32 bits.
const addrWords = 4

// ownerOf returns the comment of a member's elements.
func ownerOf(m model.Member) string {
	if len(m.Veths) == 0 {
		return m.Addrs[0].String()
	}
	return m.Veths[0].Veth
}

// elements is the content of a domain's two tables.
type elements struct{ inet, bridge []nftables.Element }

// add adds all that the tables hold of one container.
func (e *elements) add(x index, m model.Member) {
	if len(m.Addrs) == 0 {
		return
	}
	owner := ownerOf(m)
	inet := func(set string, parts ...[]byte) {
		e.inet = append(e.inet, nftables.Element{Set: set, Key: nftexpr.Key(parts...), Owner: owner})
	}
	sets, _ := x.setsOf(m.Job)
	if m.Disputed {
		sets = append(sets, setWithheld)
	}
	if sets = append(sets, setContainers); m.Job.Identified() {
		sets = append(sets, setIdentified, setDenied+spec.Ingress.String(), setDenied+spec.Egress.String())
	}
	for _, addr := range m.Addrs {
		f, ip := nftexpr.FamilyOf(addr), addr.AsSlice()
		for _, set := range sets {
			inet(f.Set(set), ip)
		}
		for _, own := range m.Addrs {
			if nftexpr.FamilyOf(own) == f {
				inet(f.Set(setSelf), ip, own.AsSlice())
			}
		}
		if x.isolates && m.Job.Identified() {
			for i, half := range namespaceHash(m.Job) {
				inet(f.Set(setInNamespace+strconv.Itoa(i)), ip, half)
				inet(f.Set(setNamespaceOf+strconv.Itoa(i)), ip)
				e.inet[len(e.inet)-1].Value = string(half)
			}
		}
	}
	for _, plug := range m.Veths {
		origin := plug.Bridge
		inet(setPlugs, nftexpr.LinkName(plug.Veth))
		inet(setForged, nftexpr.LinkName(plug.Veth))
		if origin == "" {
			origin = plug.Veth
		} else {
			e.addPort(x, m, plug, sets)
		}
		for _, addr := range m.Addrs {
			inet(nftexpr.FamilyOf(addr).Set(setOrigins), nftexpr.LinkName(origin), addr.AsSlice())
		}
	}
}

// addPort adds what the bridge table holds of one veth. sets are those of its job.
func (e *elements) addPort(x index, m model.Member, plug model.VethPair, sets []string) {
	bridge := func(set string, parts ...[]byte) {
		e.bridge = append(e.bridge, nftables.Element{Set: set, Key: nftexpr.Key(parts...), Owner: ownerOf(m)})
	}
	veth := nftexpr.LinkName(plug.Veth)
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
		bridge(nftexpr.FamilyOf(addr).Set(setContainers), addr.AsSlice())
		bridge(nftexpr.FamilyOf(addr).Set(setSources), veth, mac, addr.AsSlice())
	}
	isolated := x.isolates && m.Job.Identified()
	for _, d := range spec.Directions() {
		if !slices.Contains(sets, x.limited[d]) && (d == spec.Egress || !isolated) {
			bridge(x.multicastSet(d), veth)
		}
	}
}

func elementsOf(x index, members []model.Member) (e elements) {
	for _, m := range members {
		e.add(x, m)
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
