package tables

import (
	"slices"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// TablePrefix starts the name of every policy table.
const TablePrefix = "nomad_cni_policy_"

// TableName returns the name of both tables of the realm of a policy file.
func TableName(file string) string { return TablePrefix + shortHash(file)[:8] }

// Of returns the tables of the realms that have networks, and those that stay for orphans.
// It parses a realm's policy only if the realm has no Index.
func Of(realms []spec.Realm, orphans Orphans) (tables []nft.Table) {
	for _, realm := range realms {
		if len(realm.Families) > 0 {
			tables = append(tables, tablesOf(realm)...)
		}
	}
	return append(tables, orphans.lostTables...)
}

// tablesOf returns a realm's inet table, and its bridge table if it needs one.
func tablesOf(realm spec.Realm) []nft.Table {
	x := indexFor(realm)
	members := elementsOf(x, realm.Members)
	name := TableName(realm.File)
	bare := withoutContainers(realm)
	tables := []nft.Table{{
		TableID:   nft.Inet(name),
		Design:    inetDesign{bare},
		Elements:  appendRemote(slices.Concat(members.inet, askerElements(realm)), x, realm),
		BulkOwner: remoteOwner,
	}}
	if len(realm.Bridges) > 0 {
		tables = append(tables, nft.Table{
			TableID:  nft.Bridge(name),
			Design:   bridgeDesign{bare},
			Elements: slices.Concat(gatewayElements(realm), members.bridge),
		})
	}
	return tables
}

// withoutContainers returns the part of a realm that its rules depend on.
func withoutContainers(realm spec.Realm) spec.Realm {
	var remote []model.RemoteNetwork
	for _, network := range realm.Remote {
		remote = append(remote, model.RemoteNetwork{Network: network.Network, Ranges: network.Ranges, NodesUnknown: network.NodesUnknown})
	}
	realm.Members = nil
	realm.ServiceDomain, realm.ServiceRanges, realm.WithoutResolver = "", nil, nil
	realm.Remote = remote
	return realm
}

// inetDesign is the nft.Design of a realm's inet table.
type inetDesign struct{ realm spec.Realm }

// Build implements nft.Design.
func (d inetDesign) Build() (nft.Layout, error) {
	return build(d.realm, (*builder).inetTable, (*builder).inetPassMarks)
}

// bridgeDesign is the nft.Design of a realm's bridge table.
type bridgeDesign struct{ realm spec.Realm }

// Build implements nft.Design.
func (d bridgeDesign) Build() (nft.Layout, error) {
	return build(d.realm, (*builder).bridgeTable, (*builder).bridgePassMarks)
}
