package balancer

import (
	"fmt"
	"hash/crc32"
	"net/netip"
	"slices"
	"strconv"

	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// TableName is the table's, in the inet family.
const TableName = "nomad_cni_services"

// The sets. All but the last exist for each family, and the first two for each Audience.
const (
	mapServices  = "services"
	mapInstances = "instances"
	// setSelf has each container's address twice over, since nftables cannot compare two fields.
	setSelf = "self"
	// setMapped has the containers' ports to which a mapped port leads.
	setMapped = "mapped"
	// SetRevision has one element, which tells what the maps were filled from.
	SetRevision = "revision"
)

// Design is the nft.Design of the table.
type Design struct {
	Ranges    []netip.Prefix
	Audiences []Audience
	// Subnets and Joined are those of all of the host's networks.
	Subnets []model.Subnet
	Joined  [][]netip.Prefix
}

// Audience is the containers for which an instance is at the same address. Only those of one cluster network
// have a route to its containers on other nodes, so the rest must use their mapped ports. Most hosts have one
// audience. The host itself belongs to the first.
type Audience struct {
	// Network names the cluster network, or is empty for all networks that end at this host.
	Network string
	Clients []Clients
}

// Clients are the containers of one subnet.
type Clients struct {
	Subnet netip.Prefix
	// Link is empty on ptp.
	Link string
}

// maps names one audience's sets and chains in one family.
type maps struct {
	nft.Family
	audience int
}

func (m maps) name(base string) string {
	if m.audience > 0 {
		base += "_for_" + strconv.Itoa(m.audience+1)
	}
	return m.Set(base)
}

func (d Design) families() (families []nft.Family) {
	for _, r := range d.Ranges {
		families = model.Union(families, nft.FamilyOf(r.Addr()))
	}
	return families
}

func (d Design) allMaps() (all []maps) {
	for _, f := range d.families() {
		for audience := range d.Audiences {
			all = append(all, maps{f, audience})
		}
	}
	return all
}

func (d Design) serves(addr netip.Addr) bool {
	return slices.ContainsFunc(d.Ranges, func(r netip.Prefix) bool { return r.Contains(addr) })
}

// Content is the services that a transaction has read.
type Content struct {
	// Revision changes with any service.
	Revision uint32
	Services []Service
	// Whole means that Services are all there are.
	Whole bool
}

// Table returns the table for these running containers. With no content, the kernel keeps the services that it has.
func (d Design) Table(running []*model.Attachment, content *Content) nft.Table {
	table := nft.Table{TableID: nft.Inet(TableName), Design: d, Bulk: []string{SetRevision}, BulkAsFound: content == nil}
	for _, m := range d.allMaps() {
		table.Bulk = append(table.Bulk, m.name(mapServices), m.name(mapInstances))
	}
	for _, rec := range running {
		table.Elements = append(table.Elements, d.containerElements(rec)...)
	}
	if content != nil {
		table.Elements = append(table.Elements, d.RevisionElement(content.Revision))
		table.Elements = d.appendServices(table.Elements, content.Services)
	}
	return table
}

// RevisionElement returns the element that the kernel has if its maps hold a revision of the services. It is
// written with them, and it covers all else that they depend on.
func (d Design) RevisionElement(revision uint32) nft.Element {
	text := fmt.Append(nil, revision, d.Ranges)
	for _, audience := range d.Audiences {
		text = fmt.Appendf(text, " %q", audience.Network)
	}
	return nft.Element{Set: SetRevision, Key: nft.Key(nft.Native(crc32.ChecksumIEEE(text)))}
}
