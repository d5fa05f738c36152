package tables

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/google/nftables"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// Orphans is what the kernel's tables hold of running containers whose records are lost. It
// stays there, since a lost record must neither open a container nor cut it off.
// The zero value is none.
type Orphans struct {
	// Addrs are those of the containers that keep their elements in the table of a known domain.
	Addrs []netip.Addr
	// Tables names the tables whose domains are lost, and that stay for their containers.
	Tables []string

	// inDomain holds the elements of Addrs, by their domain's file.
	inDomain   map[string]orphanElements
	lostTables []nft.Table
}

// orphanElements is what one domain's tables hold of its orphans.
type orphanElements struct {
	elements
	families []model.Family
}

// ObserveOrphans looks for orphans in the kernel. known are the addresses of all containers that
// the ledger knows, or did before this transaction. The domains' members count as known too.
// Where there are no orphans it reads two sets of each domain, and parses no policy.
func ObserveOrphans(ctx context.Context, conn *nft.Conn, domains []spec.Domain, known []netip.Addr) (Orphans, error) {
	present, err := conn.Tables(ctx, TablePrefix)
	if len(domains) == 0 && nft.Absent(err) {
		return Orphans{}, nil
	}
	var orphans Orphans
	for _, id := range present {
		if err == nil && id.Family == nftables.TableFamilyINet {
			err = orphans.observe(ctx, conn, id.Name, domains, known)
		}
	}
	if err != nil {
		return Orphans{}, errors.Join(fmt.Errorf("list the policy's nftables: %w", err), context.Cause(ctx))
	}
	slices.SortFunc(orphans.Addrs, netip.Addr.Compare)
	return orphans, nil
}

// observe adds the orphans in the tables of one name.
func (o *Orphans) observe(ctx context.Context, conn *nft.Conn, name string, domains []spec.Domain, known []netip.Addr) error {
	domain := domainOfTable(domains, name)
	if domain != nil && len(domain.Families) == 0 {
		return nil // Its last network has left it, so its tables go.
	}
	containers, err := readContainers(ctx, conn, name)
	if err != nil {
		return err
	}
	if domain != nil {
		containers.deleteKnown(known, domain.Members)
	}
	containers.deleteGone()
	if len(containers) == 0 {
		return nil
	}
	inet, inetErr := conn.Read(ctx, nft.Inet(name))
	bridge, bridgeErr := conn.Read(ctx, nft.Bridge(name))
	if err := errors.Join(inetErr, bridgeErr); err != nil {
		return err
	}
	if domain == nil {
		o.keepTables(name, inet, bridge)
		return nil
	}
	return o.keepElements(*domain, containers, inet, bridge)
}

// domainOfTable returns the domain whose tables have this name, or nil.
func domainOfTable(domains []spec.Domain, name string) *spec.Domain {
	at := slices.IndexFunc(domains, func(d spec.Domain) bool { return TableName(d.File) == name })
	if at < 0 {
		return nil
	}
	return &domains[at]
}

// keepTables keeps the tables of a lost domain as they are. Only the containers of other nodes
// are taken out, since nothing would keep those up to date.
func (o *Orphans) keepTables(name string, inet, bridge nft.KernelTable) {
	asFound := nft.Layout{AsFound: true}
	local := slices.DeleteFunc(inet.Elements, func(e nft.Element) bool {
		return isRemote(e) && !strings.HasPrefix(e.Set, setNodes)
	})
	o.Tables = append(o.Tables, name)
	o.lostTables = append(o.lostTables, nft.Table{TableID: nft.Inet(name), Design: asFound, Elements: local})
	if bridge.Exists {
		o.lostTables = append(o.lostTables, nft.Table{TableID: nft.Bridge(name), Design: asFound, Elements: bridge.Elements})
	}
}

// keepElements keeps the containers' elements, if those still mean what they did. They do not if
// the policy needs a set that the kernel lacks, because an orphan might belong in it.
func (o *Orphans) keepElements(domain spec.Domain, containers owners, inet, bridge nft.KernelTable) error {
	addrs := slices.Concat(slices.Collect(maps.Values(containers))...)
	kept := orphanElements{elements: elements{containers.own(inet.Elements), containers.own(bridge.Elements)}}
	for _, addr := range addrs {
		kept.families = append(kept.families, model.FamilyOf(addr))
	}
	for _, table := range tablesOf(domain, kept) {
		have, held := inet, &kept.inet
		if table.Family == nftables.TableFamilyBridge {
			have, held = bridge, &kept.bridge
		}
		layout, err := table.Design.Build()
		if err != nil {
			return err
		}
		wanted := map[string]bool{}
		for _, set := range layout.Sets {
			if !have.HasSet(set.Name) {
				return nil
			}
			wanted[set.Name] = true
		}
		*held = slices.DeleteFunc(*held, func(e nft.Element) bool { return !wanted[e.Set] })
	}
	if o.inDomain == nil {
		o.inDomain = map[string]orphanElements{}
	}
	o.inDomain[domain.File] = kept
	o.Addrs = append(o.Addrs, addrs...)
	return nil
}

// owners holds containers' addresses, by the comment on their elements.
type owners map[string][]netip.Addr

// ownersIn returns the containers that have their addresses among these elements.
func ownersIn(elements []nft.Element) owners {
	found := owners{}
	for _, e := range elements {
		if !strings.HasPrefix(e.Set, setContainers) {
			continue
		}
		if addr, ok := netip.AddrFromSlice([]byte(e.Key)); ok {
			found[e.Owner] = append(found[e.Owner], addr)
		}
	}
	return found
}

// readContainers returns those that the kernel's inet table of this name holds.
func readContainers(ctx context.Context, conn *nft.Conn, table string) (owners, error) {
	var elements []nft.Element
	for _, f := range nft.Families() {
		set, err := conn.ReadSet(ctx, nft.Inet(table), f.Set(setContainers))
		if err != nil {
			return nil, err
		}
		for _, e := range set {
			elements = append(elements, e.Element)
		}
	}
	return ownersIn(elements), nil
}

// deleteKnown deletes the containers that have one of these addresses, or a member's.
func (o owners) deleteKnown(addrs []netip.Addr, members []spec.Member) {
	known := make(map[netip.Addr]bool, len(addrs))
	for _, addr := range addrs {
		known[addr] = true
	}
	for _, m := range members {
		for _, addr := range m.Addrs {
			known[addr] = true
		}
	}
	maps.DeleteFunc(o, func(_ string, own []netip.Addr) bool {
		return slices.ContainsFunc(own, func(addr netip.Addr) bool { return known[addr] })
	})
}

// deleteGone deletes the containers whose veth is known not to exist.
func (o owners) deleteGone() {
	maps.DeleteFunc(o, func(veth string, _ []netip.Addr) bool {
		link, err := rtnl.Host.LinkNamed(veth)
		return link == nil && err == nil
	})
}

// own returns the elements that belong to one of the containers.
func (o owners) own(elements []nft.Element) []nft.Element {
	return slices.DeleteFunc(slices.Clone(elements), func(e nft.Element) bool { return o[e.Owner] == nil })
}
