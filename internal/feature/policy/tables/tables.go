package tables

import (
	"slices"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// TablePrefix starts the name of every policy table.
const TablePrefix = "nomad_cni_policy_"

// TableName returns the name of both tables of the domain of a policy file.
func TableName(file string) string { return TablePrefix + shortHash(file)[:8] }

// Of returns the tables of the domains that have networks, and those that stay for orphans.
// It parses a domain's policy only if the domain has no Index.
func Of(domains []spec.Domain, orphans Orphans) (tables []nft.Table) {
	for _, domain := range domains {
		if len(domain.Families) > 0 {
			tables = append(tables, tablesOf(domain)...)
		}
	}
	return append(tables, orphans.lostTables...)
}

// tablesOf returns a domain's inet table, and its bridge table if it needs one.
func tablesOf(domain spec.Domain) []nft.Table {
	x := indexFor(domain)
	members := elementsOf(x, domain.Members)
	name := TableName(domain.File)
	bare := withoutContainers(domain)
	tables := []nft.Table{{
		TableID:  nft.Inet(name),
		Design:   inetDesign{bare},
		Elements: slices.Concat(members.inet, remoteElements(x, domain)),
	}}
	if len(domain.Bridges) > 0 {
		tables = append(tables, nft.Table{
			TableID:  nft.Bridge(name),
			Design:   bridgeDesign{bare},
			Elements: slices.Concat(gatewayElements(domain), members.bridge),
		})
	}
	return tables
}

// withoutContainers returns the part of a domain that its rules depend on.
func withoutContainers(domain spec.Domain) spec.Domain {
	var remote []model.RemoteNetwork
	for _, network := range domain.Remote {
		remote = append(remote, model.RemoteNetwork{Network: network.Network, Ranges: network.Ranges, NodesUnknown: network.NodesUnknown})
	}
	domain.Members = nil
	domain.Remote = remote
	return domain
}

// inetDesign is the nft.Design of a domain's inet table.
type inetDesign struct{ domain spec.Domain }

// Build implements nft.Design.
func (d inetDesign) Build() (nft.Layout, error) {
	return build(d.domain, (*builder).inetTable, (*builder).inetPassMarks)
}

// bridgeDesign is the nft.Design of a domain's bridge table.
type bridgeDesign struct{ domain spec.Domain }

// Build implements nft.Design.
func (d bridgeDesign) Build() (nft.Layout, error) {
	return build(d.domain, (*builder).bridgeTable, (*builder).bridgePassMarks)
}
