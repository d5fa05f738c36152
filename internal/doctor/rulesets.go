package doctor

import (
	"context"
	"fmt"
	"maps"
	"os/exec"
	"slices"
	"strings"
	"time"

	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/conflist"
	"nomad-bridge-cni/internal/doctor/trace"
	"nomad-bridge-cni/internal/firewall/iptables"
	"nomad-bridge-cni/internal/firewall/nftables"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// readFirewalls readies x.firewalls, which read nftables on demand until done.
func (x *exam) readFirewalls(ctx context.Context) (done func()) {
	foreign, err := trace.OpenForeign(ctx)
	if !nftables.Absent(err) {
		x.failed("read nftables", err)
	}
	x.firewalls = map[model.Family]trace.Firewall{}
	for _, family := range model.Families {
		current, other := x.readRulesets(ctx, family)
		x.firewalls[family] = trace.Firewall{Current: current, Other: other, Foreign: foreign}
	}
	return foreign.Close
}

func (x *exam) checkFirewalls() {
	flows := x.flows()
	for _, family := range model.Families {
		fw := x.firewalls[family]
		x.checkUnreadable(fw, family)
		x.checkDuplicates(fw.Current)
		x.checkStockRules(fw.Current, family)
		x.checkTranslation(fw.Current, family)
		for _, flow := range flows {
			if flow.IPv6 == (family == model.IPv6) {
				x.checkFlow(flow, fw)
			}
		}
		x.checkObstacles(fw, family)
		x.failed("read nftables", fw.Foreign.Err())
	}
	x.checkSavedFiles()
}

// readRulesets returns the rules that the iptables command sees, and those of the
// other variant, which the kernel applies just the same.
func (x *exam) readRulesets(ctx context.Context, family model.Family) (current, other *trace.Ruleset) {
	program := iptables.Program(family)
	// If a network needs the command, the reconciler has reported its failure.
	listing, variant, _ := iptables.List(ctx, family)
	current, hidden := trace.NewRuleset(program, variant, listing), iptables.Legacy
	if variant == iptables.Legacy {
		hidden = iptables.NFT
	}
	other = trace.NewRuleset(program+"-"+string(hidden), hidden, iptables.Parse(save(ctx, program, hidden)))

	var chains []string
	for chain, content := range other.Listing {
		if len(content.Rules) > 0 || content.Policy == "DROP" {
			chains = append(chains, other.Program+" "+chain.String())
		}
	}
	if slices.Sort(chains); len(chains) > 0 && variant != "" {
		x.report(Finding{Severity: Warning, Code: IPTablesSplit, Details: chains,
			Cause: fmt.Sprintf("iptables is the %s variant, and the %s one has rules too; both apply, and neither sees the other's", variant, hidden),
			Fix:   "make every program use one variant (update-alternatives --config iptables), and reboot"})
	}
	return current, other
}

// save lists a variant's rules. Unlike -L, it creates no table. Without the program
// there is no telling.
func save(ctx context.Context, program string, variant iptables.Variant) string {
	cmd := exec.CommandContext(ctx, program+"-"+string(variant)+"-save")
	cmd.WaitDelay = time.Second
	saved, _ := cmd.Output()
	return string(saved)
}

// checkDuplicates finds what racing stock plugins leave in chains that no record
// accounts for.
func (x *exam) checkDuplicates(r *trace.Ruleset) {
	var details, commands []string
	chains := slices.SortedFunc(maps.Keys(r.Rules), func(a, b iptables.Chain) int { return strings.Compare(a.String(), b.String()) })
	for _, chain := range chains {
		seen := map[string]bool{}
		for _, rule := range r.Rules[chain] {
			stock := strings.HasPrefix(chain.Name, "CNI-") || strings.HasPrefix(rule.Target, "CNI-") || chain.Name == config.NomadAdminChain
			if stock && seen[rule.Spec] {
				details = append(details, fmt.Sprintf("%s rule in %s: %s", r.Program, chain, rule.Spec))
				commands = append(commands, edit(r, "-D", chain, rule.Spec))
			}
			seen[rule.Spec] = true
		}
	}
	// Repair comes first, and may leave none.
	if len(details) > 0 && !x.drifted(model.Duplicated) {
		x.report(Finding{Severity: Warning, Code: RulesDuplicated, Details: slices.Compact(details), Fix: strings.Join(commands, " && "),
			Cause: "stock plugins have written " + r.Program + " rules more than once"})
	}
}

// edit returns the command that adds or deletes a rule.
func edit(r *trace.Ruleset, verb string, chain iptables.Chain, spec string) string {
	words := []string{r.Program}
	if chain.Table != "filter" {
		words = append(words, "-t", chain.Table)
	}
	for _, word := range slices.Concat([]string{verb, chain.Name}, iptables.Split(spec)) {
		words = append(words, conflist.Quote(word))
	}
	return strings.Join(words, " ")
}

// checkTranslation sends a client's packet to each mapped port, and sees whether
// it comes out at the container.
func (x *exam) checkTranslation(r *trace.Ruleset, family model.Family) {
	prerouting := iptables.Chain{Table: "nat", Name: "PREROUTING"}
	for _, c := range x.containers {
		// The reconciler's own findings say it better.
		if c.record != nil && (x.drifted(model.Missing) || x.drifted(model.Shadowed)) {
			continue
		}
		for _, port := range c.ports {
			if port.backend != model.IPTables || model.FamilyOf(port.to.Addr()) != family {
				continue
			}
			p := trace.Packet{IPv6: family == model.IPv6, In: x.arrival(port.HostIP), Protocol: port.Protocol, Port: port.HostPort, ToHost: true}
			if port.Specific() {
				p.Dst = port.HostIP
			}
			_, end := r.Follow(prerouting, p)
			f := Finding{Severity: Error, Network: c.Network, Details: []string{fmt.Sprintf("%s of %s", port, c)}}
			switch {
			case end.Chain.Name == c.ChainName("DN-"):
				continue
			case end.Spec != "":
				f.Code, f.Fix = RulesShadowed, edit(r, "-D", end.Chain, end.Spec)
				f.Cause = fmt.Sprintf("%s chain %s takes mapped ports first", r.Program, end.Chain)
				if rival, found := x.stockOwnerOf(end.Chain); found && x.isLeftover(rival) {
					f.Cause, f.Fix = "the rules of dead container "+rival.ContainerID+" take mapped ports first", x.commandOnFiles("gc")
				} else if found {
					f.Cause, f.Fix = "container "+rival.ContainerID+" has the same host ports, and came first", "stop one of the two containers"
				} else {
					f.Fix = "stop the program that has the port, or: " + f.Fix
				}
			// With the jump in place, it is portmap's conditions that turn the packet away.
			case !r.Jumps(prerouting.Name, portmap.DNATChain):
				f.Code, f.Cause = RulesMissing, fmt.Sprintf("nothing in %s chain %s leads to the port mappings", r.Program, prerouting)
				f.Fix = edit(r, "-A", prerouting, "-m addrtype --dst-type LOCAL -j "+portmap.DNATChain)
			default:
				continue
			}
			x.report(f)
		}
	}
}

func (x *exam) stockOwnerOf(chain iptables.Chain) (portmap.Owner, bool) {
	for _, stock := range x.seen.Stock {
		if stock.Owner.ChainName("DN-") == chain.Name {
			return stock.Owner, true
		}
	}
	return portmap.Owner{}, false
}
