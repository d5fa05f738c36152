package doctor

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/host/trace"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/portmap"
)

// checkIPTablesVariants finds rules in the variant of iptables that is not in use.
func checkIPTablesVariants(x *survey.Survey) {
	for _, family := range model.Families {
		current, other := x.Firewalls[family].Current, x.Firewalls[family].Other
		var chains []string
		for chain, content := range other.Listing {
			if len(content.Rules) > 0 || content.Policy == "DROP" {
				chains = append(chains, other.Program+" "+chain.String())
			}
		}
		if slices.Sort(chains); len(chains) > 0 && current.Variant != "" {
			x.Report(survey.Finding{Severity: survey.Warning, Code: survey.IPTablesSplit, Details: chains,
				Cause: fmt.Sprintf("iptables is the %s variant, and the %s one has rules too; both apply, and neither sees the other's", current.Variant, other.Variant),
				Fix:   "make every program use one variant (update-alternatives --config iptables), and reboot"})
		}
	}
}

// checkDuplicateRules finds what racing stock plugins leave in chains that no record
// accounts for.
func checkDuplicateRules(x *survey.Survey, family model.Family) {
	r := x.Firewalls[family].Current
	var details, commands []string
	chains := slices.SortedFunc(maps.Keys(r.Rules), func(a, b iptables.Chain) int { return strings.Compare(a.String(), b.String()) })
	for _, chain := range chains {
		seen := map[string]bool{}
		for _, rule := range r.Rules[chain] {
			stock := strings.HasPrefix(chain.Name, "CNI-") || strings.HasPrefix(rule.Target, "CNI-") || chain.Name == config.NomadAdminChain
			if stock && seen[rule.Spec] {
				details = append(details, fmt.Sprintf("%s rule in %s: %s", r.Program, chain, rule.Spec))
				commands = append(commands, survey.IPTablesCommand(r.Program, "-D", chain, rule.Spec))
			}
			seen[rule.Spec] = true
		}
	}
	// Repair comes first, and may leave none.
	if len(details) > 0 && !x.Drifted(model.Duplicated) {
		x.Report(survey.Finding{Severity: survey.Warning, Code: survey.RulesDuplicated, Details: slices.Compact(details), Fix: strings.Join(commands, " && "),
			Cause: "stock plugins have written " + r.Program + " rules more than once"})
	}
}

// checkStockRules finds stock containers that have lost rules of their own.
func checkStockRules(x *survey.Survey, family model.Family) {
	r := x.Firewalls[family].Current
	if r.Listing == nil {
		return
	}
	for _, c := range x.Containers {
		unmasked := slices.ContainsFunc(c.Masqueraded, func(m survey.Masqueraded) bool {
			now, _ := m.Dir.Read(m.Addr) // a DEL frees the lease before the rule
			return now == m.Lease && model.FamilyOf(m.Addr) == family && !r.Jumps("POSTROUTING", c.ChainName(""))
		})
		ports := iptables.Chain{Table: "nat", Name: c.ChainName("DN-")}
		unmapped := len(r.Rules[ports]) > 0 && !r.Jumps(portmap.DNATChain, ports.Name)
		if len(c.Masqueraded) > 0 && (unmasked || unmapped) {
			x.Report(survey.Finding{Severity: survey.Error, Code: survey.RulesMissing, Network: c.Network, Details: []string{fmt.Sprintf("%s %v", c, c.Addrs)},
				Cause: "stock containers have lost their masquerading or their ports, as after a firewall reload",
				Fix:   "replace those allocations with `nomad alloc stop`; repair restores only what this plugin attached"})
		}
	}
}

// checkTranslation sends a client's packet to each mapped port, and sees whether
// it comes out at the container.
func checkTranslation(x *survey.Survey, family model.Family) {
	r := x.Firewalls[family].Current
	prerouting := iptables.Chain{Table: "nat", Name: "PREROUTING"}
	for _, c := range x.Containers {
		// The reconciler's own findings say it better.
		if c.Record != nil && (x.Drifted(model.Missing) || x.Drifted(model.Shadowed)) {
			continue
		}
		for _, port := range c.Ports {
			if port.Backend != model.IPTables || model.FamilyOf(port.To.Addr()) != family {
				continue
			}
			p := trace.Packet{IPv6: family == model.IPv6, In: x.Arrival(port.HostIP), Protocol: port.Protocol, Port: port.HostPort, ToHost: true}
			if port.Specific() {
				p.Dst = port.HostIP
			}
			_, end := r.Follow(prerouting, p)
			f := survey.Finding{Severity: survey.Error, Network: c.Network, Details: []string{fmt.Sprintf("%s of %s", port, c)}}
			switch {
			case end.Chain.Name == c.ChainName("DN-"):
				continue
			case end.Spec != "":
				f.Code, f.Fix = survey.RulesShadowed, survey.IPTablesCommand(r.Program, "-D", end.Chain, end.Spec)
				f.Cause = fmt.Sprintf("%s chain %s takes mapped ports first", r.Program, end.Chain)
				if rival, found := stockOwnerOf(x, end.Chain); found && x.IsLeftover(rival) {
					f.Cause, f.Fix = "the rules of dead container "+rival.ContainerID+" take mapped ports first", x.CommandOnFiles("gc")
				} else if found {
					f.Cause, f.Fix = "container "+rival.ContainerID+" has the same host ports, and came first", "stop one of the two containers"
				} else {
					f.Fix = "stop the program that has the port, or: " + f.Fix
				}
			// With the jump in place, it is portmap's conditions that turn the packet away.
			case !r.Jumps(prerouting.Name, portmap.DNATChain):
				f.Code, f.Cause = survey.RulesMissing, fmt.Sprintf("nothing in %s chain %s leads to the port mappings", r.Program, prerouting)
				f.Fix = survey.IPTablesCommand(r.Program, "-A", prerouting, "-m addrtype --dst-type LOCAL -j "+portmap.DNATChain)
			default:
				continue
			}
			x.Report(f)
		}
	}
}

func stockOwnerOf(x *survey.Survey, chain iptables.Chain) (portmap.Owner, bool) {
	for _, stock := range x.Seen.Stock {
		if stock.Owner.ChainName("DN-") == chain.Name {
			return stock.Owner, true
		}
	}
	return portmap.Owner{}, false
}
