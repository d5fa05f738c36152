package tables

import (
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// remoteOwner is the comment of the elements for other nodes' containers. No veth can have this name. Only one
// node can list such an address, so it has no other owner.
const remoteOwner = "other node"

// isRemote reports whether an element is about another node, or one of its containers. The nodes' own addresses
// are in sets of their own, with no comment, as the containers' were in release 1.1.0.
func isRemote(e nft.Element) bool { return e.Owner == remoteOwner || strings.HasPrefix(e.Set, remote) }

// remoteAddr returns the address with which a remote element's key starts. At most one word follows it.
func remoteAddr(e nft.Element) netip.Addr {
	size := min(net.IPv4len, len(e.Key))
	if len(e.Key) >= net.IPv6len {
		size = net.IPv6len
	}
	addr, _ := netip.AddrFromSlice([]byte(e.Key[:size]))
	return addr
}

// remoteEntry is a set that holds a remote address, and what follows the address in the key.
type remoteEntry struct {
	set  string
	rest []byte
}

// remoteEntries returns the entries for each address of a job's containers on other nodes.
func (x index) remoteEntries(f nft.Family, job model.Job) (entries []remoteEntry) {
	if !job.Identified() {
		return []remoteEntry{{set: f.Set(setOutsiders)}}
	}
	for _, set := range append(x.setsOf(job), setIdentified) {
		entries = append(entries, remoteEntry{set: f.Set(set)})
	}
	if x.isolates {
		for i, half := range namespaceHash(job) {
			entries = append(entries, remoteEntry{f.Set(setInNamespace + strconv.Itoa(i)), half})
		}
	}
	return entries
}

// nodeEntries returns the entries for each of another node's own addresses.
func nodeEntries(f nft.Family, node model.RemoteNode) []remoteEntry {
	entries := []remoteEntry{{set: f.Set(setNodes)}}
	if node.PortsUnknown {
		entries = append(entries, remoteEntry{set: f.Set(setPortsUnknown)})
	}
	if node.Unaware {
		entries = append(entries, remoteEntry{set: f.Set(setUnaware)})
	}
	return entries
}

// remoteAddress is an address that has to do with other nodes, and the sets that hold it.
type remoteAddress struct {
	addr    netip.Addr
	entries []remoteEntry
	// owner is empty for the address of a node.
	owner string
}

// appendRemote appends all that the inet table holds of other nodes. That may be hundreds of thousands of
// elements, so it makes room for them once.
func appendRemote(elements []nft.Element, x index, realm spec.Realm) []nft.Element {
	addresses := remoteAddresses(x, realm)
	count := 0
	for _, a := range addresses {
		count += len(a.entries)
	}
	elements = slices.Grow(elements, count)

	for _, a := range addresses {
		addr := a.addr.AsSlice()
		addrKey := nft.Key(addr)
		for _, e := range a.entries {
			key := addrKey
			if e.rest != nil {
				key = nft.Key(addr, e.rest)
			}
			elements = append(elements, nft.Element{Set: e.set, Key: key, Owner: a.owner})
		}
	}
	return elements
}

// remoteAddresses returns those of the other nodes and of their containers, and those that they know this one by.
func remoteAddresses(x index, realm spec.Realm) (addresses []remoteAddress) {
	// A subnet that this node's containers still run on may have gone to another node.
	counts := func(addr netip.Addr) bool {
		return slices.Contains(realm.Families, model.FamilyOf(addr)) && !realm.Covers(addr)
	}

	type jobInFamily struct {
		model.Job
		nft.Family
	}
	cache := map[jobInFamily][]remoteEntry{}
	for _, network := range realm.Remote {
		addresses = slices.Grow(addresses, len(network.Nodes)+len(network.Containers))
		for _, addr := range network.Told {
			if counts(addr) {
				told := remoteEntry{set: nft.FamilyOf(addr).Set(setTold)}
				addresses = append(addresses, remoteAddress{addr: addr, entries: []remoteEntry{told}})
			}
		}
		for _, node := range network.Nodes {
			for _, addr := range node.Addrs {
				if counts(addr) {
					addresses = append(addresses, remoteAddress{addr: addr, entries: nodeEntries(nft.FamilyOf(addr), node)})
				}
			}
		}
		for _, c := range network.Containers {
			for _, addr := range c.Addrs {
				key := jobInFamily{c.Job, nft.FamilyOf(addr)}
				if cache[key] == nil {
					cache[key] = x.remoteEntries(key.Family, c.Job)
				}
				if counts(addr) {
					addresses = append(addresses, remoteAddress{addr, cache[key], remoteOwner})
				}
			}
		}
	}
	return addresses
}
