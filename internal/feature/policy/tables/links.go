package tables

import (
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// Links are those through which a table's containers reach the host.
type Links struct {
	// Bridges hold the veths in Ports.
	Bridges, Ports []string
	// PTP has the addresses behind each of the other veths.
	PTP map[string][]netip.Addr
}

// LinksOf returns the links that the elements of an inet table name.
func LinksOf(elements []nft.Element) Links {
	links := Links{PTP: map[string][]netip.Addr{}}
	nameIn := func(e nft.Element) string { return unix.ByteSliceToString([]byte(e.Key[:unix.IFNAMSIZ])) }
	var veths []string
	for _, e := range elements {
		switch {
		case e.Set == setVeths:
			veths = append(veths, nameIn(e))
		case strings.HasPrefix(e.Set, setOrigins):
			addr, _ := netip.AddrFromSlice([]byte(e.Key[unix.IFNAMSIZ:]))
			links.PTP[nameIn(e)] = append(links.PTP[nameIn(e)], addr)
		}
	}
	slices.Sort(veths)
	// An origin that is no veth is a bridge, and a veth that is no origin is a bridge's port.
	for origin := range links.PTP {
		if _, isVeth := slices.BinarySearch(veths, origin); !isVeth {
			links.Bridges = model.Union(links.Bridges, origin)
			delete(links.PTP, origin)
		}
	}
	slices.Sort(links.Bridges)
	links.Ports = slices.DeleteFunc(veths, func(veth string) bool { return links.PTP[veth] != nil })
	return links
}

// Has reports whether a link is one of them.
func (l Links) Has(name string) bool {
	_, isPort := slices.BinarySearch(l.Ports, name)
	return isPort || l.PTP[name] != nil || slices.Contains(l.Bridges, name)
}
