package doctor

import (
	"fmt"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/host/trace"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// checkTranslation sends a client's packet to each port that iptables maps, and sees whether
// it comes out at the container.
func checkTranslation(x *survey.Survey, family model.Family) {
	for _, c := range x.Containers {
		// For our own containers, checkDrift has said more exactly what is wrong.
		if c.Record != nil && (x.Drifted(model.Missing) || x.Drifted(model.Shadowed)) {
			continue
		}
		for _, port := range c.Ports {
			if port.Backend == model.IPTables && model.FamilyOf(port.To.Addr()) == family {
				checkTranslationOf(x, x.Firewalls[family].Current, c, port)
			}
		}
	}
}

func checkTranslationOf(x *survey.Survey, r *trace.Ruleset, c survey.Container, port survey.Port) {
	prerouting := iptables.Chain{Table: "nat", Name: "PREROUTING"}
	p := trace.Packet{IPv6: port.To.Addr().Is6(), In: x.Arrival(port.HostIP), Protocol: port.Protocol, Port: port.HostPort, ToHost: true}
	if port.Specific() {
		p.Dst = port.HostIP
	}
	_, end := r.Follow(prerouting, p)
	f := survey.Finding{Severity: survey.Error, Network: c.Network, Details: []string{fmt.Sprintf("%s of %s", port, c)}}
	switch {
	case end.Chain.Name == c.ChainName("DN-"):
		return
	case end.Spec != "":
		f.Code = survey.RulesShadowed
		f.Cause, f.Fix = explainShadow(x, r, end)
	case !r.Jumps(prerouting.Name, portmap.DNATChain):
		f.Code = survey.RulesMissing
		f.Cause = fmt.Sprintf("nothing in %s chain %s leads to the port mappings", r.Program, prerouting)
		f.Fix = survey.IPTablesCommand(r.Program, "-A", prerouting, "-m addrtype --dst-type LOCAL -j "+portmap.DNATChain)
	default:
		return // The jump is in place, so portmap's own conditions turn the packet away, which is meant.
	}
	x.Report(f)
}

// explainShadow says whose rule has taken a packet that was meant for a mapped port.
func explainShadow(x *survey.Survey, r *trace.Ruleset, end trace.Fate) (cause, fix string) {
	rival, isStock := stockOwnerOf(x, end.Chain)
	switch {
	case isStock && x.IsLeftover(rival):
		return "the rules of dead container " + rival.ContainerID + " take mapped ports first", x.CommandOnFiles("gc")
	case isStock:
		return "container " + rival.ContainerID + " has the same host ports, and came first", "stop one of the two containers"
	}
	cause = fmt.Sprintf("%s chain %s takes mapped ports first", r.Program, end.Chain)
	return cause, "stop the program that has the port, or: " + survey.IPTablesCommand(r.Program, "-D", end.Chain, end.Spec)
}

func stockOwnerOf(x *survey.Survey, chain iptables.Chain) (portmap.Owner, bool) {
	for _, stock := range x.Seen.Stock {
		if stock.Owner.ChainName("DN-") == chain.Name {
			return stock.Owner, true
		}
	}
	return portmap.Owner{}, false
}
