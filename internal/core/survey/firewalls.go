package survey

import (
	"context"
	"os/exec"
	"time"

	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/host/trace"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// ReadFirewalls sets x.Firewalls. They read nftables on demand, until done is called.
func (x *Survey) ReadFirewalls(ctx context.Context) (done func()) {
	foreign, err := trace.OpenForeign(ctx)
	if !nft.Absent(err) {
		x.Failed("read nftables", err)
	}
	x.Firewalls = map[model.Family]trace.Firewall{}
	for _, family := range model.Families {
		current, other := readRulesets(ctx, family)
		x.Firewalls[family] = trace.Firewall{Current: current, Other: other, Foreign: foreign}
	}
	return foreign.Close
}

// readRulesets returns the rules that the iptables command sees, and those of the
// other variant, which the kernel applies just the same.
func readRulesets(ctx context.Context, family model.Family) (current, other *trace.Ruleset) {
	program := iptables.Program(family)
	// If a network needs the command, the reconciler has reported its failure.
	listing, variant, _ := iptables.List(ctx, family)
	current = trace.NewRuleset(program, variant, listing)
	hidden := iptables.Legacy
	if variant == iptables.Legacy {
		hidden = iptables.NFT
	}
	other = trace.NewRuleset(program+"-"+string(hidden), hidden, iptables.Parse(save(ctx, program, hidden)))
	return current, other
}

// save lists a variant's rules. Unlike -L, it creates no table. If the variant's program is
// not installed, its rules cannot be seen, and the text is empty.
func save(ctx context.Context, program string, variant iptables.Variant) string {
	cmd := exec.CommandContext(ctx, program+"-"+string(variant)+"-save")
	cmd.WaitDelay = time.Second
	saved, _ := cmd.Output()
	return string(saved)
}
