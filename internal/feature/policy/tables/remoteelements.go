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

// remoteOwner is the comment of the elements that are about other nodes. No veth can have this name.
const remoteOwner = "other node"

// isRemote reports whether an element is about another node, or one of its containers. Release 1.1.0
// kept those in sets of their own, with no comment.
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

// remoteElements returns all that the inet table holds of other nodes.
func remoteElements(x index, realm spec.Realm) (elements []nft.Element) {
	// A subnet that this node's containers still run on may have gone to another node.
	counts := func(addr netip.Addr) bool {
		return slices.Contains(realm.Families, model.FamilyOf(addr)) && !realm.Covers(addr)
	}
	add := func(addr netip.Addr, entries ...remoteEntry) {
		for _, e := range entries {
			elements = append(elements, nft.Element{Set: e.set, Key: nft.Key(addr.AsSlice(), e.rest), Owner: remoteOwner})
		}
	}

	type jobInFamily struct {
		model.Job
		nft.Family
	}
	cache := map[jobInFamily][]remoteEntry{}
	for _, network := range realm.Remote {
		for _, addr := range network.Told {
			if counts(addr) {
				add(addr, remoteEntry{set: nft.FamilyOf(addr).Set(setTold)})
			}
		}
		for _, node := range network.Nodes {
			for _, addr := range node.Addrs {
				if counts(addr) {
					add(addr, nodeEntries(nft.FamilyOf(addr), node)...)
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
					add(addr, cache[key]...)
				}
			}
		}
	}
	return elements
}
