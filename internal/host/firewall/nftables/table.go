package nftables

import (
	"github.com/google/nftables"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// TableName is the name of the backend's table, in the inet family. The names of all our
// other tables start with it.
const TableName = "nomad_cni"

// Tables returns the backend's table, if anything needs it. It knows nothing of orphans, so it is for
// nft.Between. A Backend compares it with the kernel.
func Tables(want model.Rules) []nft.Table {
	elements := portsOf(firewall.Resolve(want.PortSets)).elements()
	if !required(want) && len(elements) == 0 {
		return nil
	}
	shared := firewall.Target{Rules: want.Shared()}
	return []nft.Table{{TableID: nft.Inet(TableName), Design: design{shared}, Elements: elements}}
}

// required reports whether a network relies on this backend.
func required(want model.Rules) bool {
	return want.Uses(model.NFTables, model.Families[:]...)
}

// design is the nft.Design of the backend's table.
type design struct{ want firewall.Target }

// chain is a chain of the table, on a hook of its own.
type chain struct {
	name string
	hook nft.Hook
	// stage selects the networks' rules for it.
	stage firewall.Stage
}

func filter(at *nftables.ChainHook, priority nftables.ChainPriority) nft.Hook {
	return nft.Hook{Type: nftables.ChainTypeFilter, At: *at, Priority: priority}
}

func translate(at *nftables.ChainHook, priority nftables.ChainPriority) nft.Hook {
	return nft.Hook{Type: nftables.ChainTypeNAT, At: *at, Priority: priority}
}

const chainLoopback = "loopback"

// The first NAT chain to translate a connection decides it. Ours run ahead of
// the usual -100, so a stale stock rule cannot capture a port.
var chains = []chain{
	{chainLoopback, filter(nftables.ChainHookInput, -150), firewall.Input},
	{"prerouting", translate(nftables.ChainHookPrerouting, -110), firewall.Exempt},
	{"output", translate(nftables.ChainHookOutput, -110), firewall.Exempt},
	{"guard", filter(nftables.ChainHookForward, -150), firewall.Guard},
	{"postrouting", translate(nftables.ChainHookPostrouting, 110), firewall.SourceNAT},
}

// Build implements nft.Design.
func (d design) Build() (layout nft.Layout, _ error) {
	for _, m := range portMaps {
		layout.Sets = append(layout.Sets, m.set())
	}
	all := d.want.RulesOf(model.NFTables)
	for _, c := range chains {
		layout.Chains = append(layout.Chains, nft.Chain{Name: c.name, Hook: &c.hook, Rules: rulesAt(all, c.stage)})
	}
	return layout, nil
}

func rulesAt(all []firewall.Rule, stage firewall.Stage) (rules []nft.Rule) {
	for _, r := range all {
		if r.Stage == stage {
			rules = append(rules, Render(r)...)
		}
	}
	if stage == firewall.Exempt { // Whoever is not exempt goes on to the maps.
		rules = append(rules, onlyOwnAddrs())
		for _, m := range portMaps {
			rules = append(rules, m.lookupRule())
		}
	}
	return rules
}
