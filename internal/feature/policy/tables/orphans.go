package tables

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/google/nftables"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/linux/rtnl"
)

// Orphans are the tables whose realms are lost beyond recovery, as after an earlier release has lost
// its ledger. They stay as they are while they hold a running container. The zero value is none.
type Orphans struct {
	// Tables has their names.
	Tables []string

	lostTables []nft.Table
}

// ObserveOrphans looks for orphans in the kernel. Where there are none, it only lists the tables.
func ObserveOrphans(ctx context.Context, conn *nft.Conn, realms []spec.Realm) (Orphans, error) {
	present, err := conn.Tables(ctx, TablePrefix)
	if len(realms) == 0 && nft.Absent(err) {
		return Orphans{}, nil
	}
	var orphans Orphans
	for _, id := range present {
		if err == nil && id.Family == nftables.TableFamilyINet && realmOfTable(realms, id.Name) == nil {
			err = orphans.keepIfInUse(ctx, conn, id.Name)
		}
	}
	if err != nil {
		return Orphans{}, errors.Join(fmt.Errorf("list the policy's nftables: %w", err), context.Cause(ctx))
	}
	return orphans, nil
}

// keepIfInUse keeps the tables of one name, unless all of their containers are gone. Only the containers
// of other nodes are taken out, since nothing would keep those up to date.
func (o *Orphans) keepIfInUse(ctx context.Context, conn *nft.Conn, name string) error {
	inet, inetErr := conn.Read(ctx, nft.Inet(name))
	bridge, bridgeErr := conn.Read(ctx, nft.Bridge(name))
	if err := errors.Join(inetErr, bridgeErr); err != nil {
		return err
	}
	local := slices.DeleteFunc(inet.Elements, func(e nft.Element) bool {
		return isRemote(e) && !strings.HasPrefix(e.Set, setNodes)
	})
	if ownersIn(local).allGone() {
		return nil
	}
	asFound := nft.Layout{AsFound: true}
	o.Tables = append(o.Tables, name)
	o.lostTables = append(o.lostTables, nft.Table{TableID: nft.Inet(name), Design: asFound, Elements: local})
	if bridge.Exists {
		o.lostTables = append(o.lostTables, nft.Table{TableID: nft.Bridge(name), Design: asFound, Elements: bridge.Elements})
	}
	return nil
}

// realmOfTable returns the realm whose tables have this name, or nil.
func realmOfTable(realms []spec.Realm, name string) *spec.Realm {
	at := slices.IndexFunc(realms, func(d spec.Realm) bool { return TableName(d.File) == name })
	if at < 0 {
		return nil
	}
	return &realms[at]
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

// allGone reports whether each container's veth is known not to exist.
func (o owners) allGone() bool {
	for veth := range o {
		link, err := rtnl.Host.LinkNamed(veth)
		if link != nil || err != nil {
			return false
		}
	}
	return true
}
