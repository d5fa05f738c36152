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

// isRemote reports whether an element is about another node, or one of its containers.
func isRemote(e nft.Element) bool { return strings.HasPrefix(e.Set, remote) }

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
func (x index) remoteEntries(job model.Job) (entries []remoteEntry) {
	_, sets := x.setsOf(job)
	for _, set := range sets {
		entries = append(entries, remoteEntry{set: remote + set})
	}
	if !x.isolates {
		return entries
	}
	if !job.Identified() {
		return append(entries, remoteEntry{set: setOutsiders})
	}
	for i, half := range namespaceHash(job) {
		entries = append(entries, remoteEntry{remote + setInNamespace + strconv.Itoa(i), half})
	}
	return entries
}

// remoteElements returns all that the inet table holds of other nodes.
func remoteElements(x index, domain spec.Domain) (elements []nft.Element) {
	add := func(addrs []netip.Addr, entries ...remoteEntry) {
		for _, addr := range addrs {
			if !slices.Contains(domain.Families, model.FamilyOf(addr)) {
				continue
			}
			for _, e := range entries {
				elements = append(elements, nft.Element{Set: nft.FamilyOf(addr).Set(e.set), Key: nft.Key(addr.AsSlice(), e.rest)})
			}
		}
	}
	byJob := map[model.Job][]remoteEntry{}
	for _, network := range domain.Remote {
		add(network.Nodes, remoteEntry{set: setNodes})
		for _, c := range network.Containers {
			entries, known := byJob[c.Job]
			if !known {
				entries = x.remoteEntries(c.Job)
				byJob[c.Job] = entries
			}
			add(c.Addrs, entries...)
		}
	}
	return elements
}
