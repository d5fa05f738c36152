package tables

import (
	"context"
	"errors"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
)

// Counts returns for each of the realm's members how many packets were denied in each
// direction since it was attached.
func Counts(ctx context.Context, realm spec.Realm) (counts [][2]uint64, err error) {
	var conn nft.Conn
	defer conn.Close()
	name := TableName(realm.File)
	byOwner := map[string][2]uint64{}
	add := func(table nft.TableID, set string, d spec.Direction) {
		elements, readErr := conn.ReadSet(ctx, table, set)
		err = errors.Join(err, readErr)
		for _, e := range elements {
			sums := byOwner[e.Owner]
			sums[d] += e.Packets
			byOwner[e.Owner] = sums
		}
	}
	for _, f := range nft.Families() {
		for _, d := range spec.Directions() {
			add(nft.Inet(name), f.Set(setDenied+d.String()), d)
		}
	}
	add(nft.Inet(name), setForged, spec.Egress)
	add(nft.Bridge(name), setForged, spec.Egress)
	counts = make([][2]uint64, len(realm.Members))
	for i, m := range realm.Members {
		counts[i] = byOwner[ownerOf(m)]
	}
	return counts, err
}
