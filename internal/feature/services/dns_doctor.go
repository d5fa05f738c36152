package services

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/hostports"
	"nomad-bridge-cni/internal/host/trace"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// The codes of doctor's findings about the resolver.
const (
	resolverDown    survey.Code = "dns-down"
	resolverTaken   survey.Code = "dns-port-taken"
	resolverBlocked survey.Code = "dns-blocked"
)

// checkResolver finds what keeps containers from their nameserver. It needs x.Firewalls.
func checkResolver(ctx context.Context, x *survey.Survey) {
	const patience = 5 * time.Second
	gateways := Nameservers(x.Descriptions())
	if len(gateways) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	status, err := askResolver(ctx)
	if err != nil && duty.AgentRuns() { // checkAgent reports one that does not run.
		x.Report(survey.Finding{
			Severity: survey.Error,
			Code:     resolverDown,
			Cause:    fmt.Sprintf("the resolver of %s does not answer, so containers can look up no name, and new ones cannot start", duty.AgentName),
			Fix:      "systemctl restart " + duty.AgentName,
		})
	}
	for _, g := range gateways {
		checkResolverPorts(x, g.Addr, status.Faults[g.Addr])
		checkWayToResolver(x, g)
	}
}

// checkResolverPorts looks for other programs on the resolver's ports. fault is why it does not listen, or "".
func checkResolverPorts(x *survey.Survey, gateway netip.Addr, fault string) {
	ports := []portmap.Mapping{
		{Protocol: portmap.UDP, HostIP: gateway, HostPort: model.DNSPort},
		{Protocol: portmap.TCP, HostIP: gateway, HostPort: model.ResolverTCPPort},
	}
	rivals, err := hostports.Find(ports, func(model.Family) bool { return true })
	x.Failed("look for sockets on the resolver's ports", err)
	if fault == "" {
		// A socket on all addresses has left the gateway to the resolver. Two on the gateway itself compete.
		rivals = slices.DeleteFunc(rivals, func(c hostports.Conflict) bool { return c.Socket.Addr() != gateway })
	}
	holders := hostports.Holders(rivals)
	for _, rival := range rivals {
		who := "another program"
		if processes := holders[rival.Socket.Inode]; len(processes) > 0 {
			who = processes[0].String()
		}
		x.Report(survey.Finding{
			Severity: survey.Error,
			Code:     resolverTaken,
			Cause:    fmt.Sprintf("%s listens on %s, and keeps the containers' queries from the resolver on %s", who, rival.Socket, gateway),
			Fix:      fmt.Sprintf("have that program listen only on the addresses that it needs, and not on %s", gateway),
		})
	}
	if fault != "" && len(rivals) == 0 {
		x.Report(survey.Finding{
			Severity: survey.Error,
			Code:     resolverDown,
			Cause:    fmt.Sprintf("the resolver does not listen on %s: %s", gateway, fault),
			Fix:      "journalctl -u " + duty.AgentName,
		})
	}
}

// checkWayToResolver follows a container's query over each protocol through the host's firewalls.
func checkWayToResolver(x *survey.Survey, g model.Gateway) {
	link := g.Link
	if link == "" {
		veths, _ := model.PTPLinks.Prefix()
		link = veths + "0"
	}
	firewall := x.Firewalls[model.FamilyOf(g.Addr)]
	for _, protocol := range []portmap.Protocol{portmap.UDP, portmap.TCP} {
		query := trace.Packet{
			IPv6: g.Addr.Is6(), In: link, Src: someClient(g), Dst: g.Addr, Protocol: protocol, Port: model.DNSPort, ToHost: true,
		}
		query, stops := firewall.Pass(query, trace.Arrival)
		reportBlocked(x, g, query, stops)
		if protocol == portmap.TCP {
			query = query.MapTo(netip.AddrPortFrom(g.Addr, model.ResolverTCPPort), 0)
			query.ToHost = true
		}
		query, stops = firewall.Pass(query, trace.Translated, trace.Input)
		reportBlocked(x, g, query, stops)
	}
}

// someClient returns an address that one of a gateway's containers may have.
func someClient(g model.Gateway) netip.Addr {
	first := g.Subnet.Addr().Next()
	if first == g.Addr {
		return first.Next()
	}
	return first
}

func reportBlocked(x *survey.Survey, g model.Gateway, query trace.Packet, stops []trace.Stop) {
	for _, stop := range stops {
		culprit, fix := survey.BlameGatewayPort(stop, g, query.Protocol, query.Port)
		x.Report(survey.Finding{
			Severity: survey.ErrorIf(!stop.Doubtful()),
			Code:     resolverBlocked,
			Cause: fmt.Sprintf("%s drops the DNS queries of the containers in %s, which arrive at port %d/%s of %s",
				culprit, g.Subnet, query.Port, query.Protocol, g.Addr),
			Details: survey.FixNotes(stop),
			Fix:     fix,
		})
	}
}
