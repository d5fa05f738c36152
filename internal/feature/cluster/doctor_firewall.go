package cluster

import (
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/feature/cluster/overlay"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/host/trace"
	"nomad-bridge-cni/internal/model"
)

// The stages that a packet passes on its way to the host itself, and from there.
var (
	inbound  = []trace.Stage{trace.Arrival, trace.Translated, trace.Input}
	outbound = []trace.Stage{trace.Output, trace.OutputTranslated, trace.Departure}
)

// checkTunnelPort follows the tunnel's outer packets from a peer and to it, through this host's firewalls.
func (e *examination) checkTunnelPort(m topology.Mesh) {
	at := slices.IndexFunc(m.Peers, func(peer topology.Node) bool { return overlay.UsesTunnel(m.Membership, peer) })
	if at < 0 {
		return
	}
	for _, link := range m.Carriers() {
		arriving := overlay.TransportOf(m.Tunnel).Arriving(m.Membership, m.Peers[at])
		arriving.In = link
		for _, stop := range e.stops(arriving, inbound) {
			culprit, fix := survey.BlameUDPPort(stop, link, m.Port)
			e.reportClosed(m, stop, fix,
				"%s drops UDP port %d on %s, where the tunnel's packets arrive from other nodes", culprit, m.Port, link)
		}

		leaving := arriving
		leaving.In, leaving.Out = "", link
		leaving.Src, leaving.Dst = arriving.Dst, arriving.Src
		leaving.ToHost, leaving.FromHost = false, true
		for _, stop := range e.stops(leaving, outbound) {
			culprit, fix := survey.BlameRule(stop)
			e.reportClosed(m, stop, fix,
				"%s drops the tunnel's packets to UDP port %d of other nodes, as they leave on %s", culprit, m.Port, link)
		}
	}
}

func (e *examination) reportClosed(m topology.Mesh, stop trace.Stop, fix, format string, args ...any) {
	e.Report(survey.Finding{
		Severity: survey.ErrorIf(!stop.Doubtful()),
		Code:     tunnelClosed,
		Network:  m.Network,
		Cause:    fmt.Sprintf(format, args...),
		Fix:      fix,
	})
	e.closed[m.Network] = e.closed[m.Network] || !stop.Doubtful()
	e.doubtful[m.Network] = e.doubtful[m.Network] || stop.Doubtful()
}

// pingStop returns where this host's firewalls surely drop a trial's ping or its answer, or nil.
func (e *examination) pingStop(m topology.Membership, t trial) *trace.Stop {
	own := m.Self.Subnets[slices.IndexFunc(m.Prefixes(), t.Subnet.Overlaps)]
	ping := trace.Packet{
		IPv6:     own.Addr().Is6(),
		Out:      overlay.LinkOf(m, t.Path),
		Src:      model.GatewayOf(own),
		Dst:      model.GatewayOf(t.Subnet),
		FromHost: true,
	}
	for _, stop := range slices.Concat(e.stops(ping, outbound), e.stops(ping.Reply(), inbound)) {
		if !stop.Doubtful() {
			return &stop
		}
	}
	return nil
}

func (e *examination) stops(p trace.Packet, stages []trace.Stage) []trace.Stop {
	_, stops := e.Firewalls[model.FamilyOf(p.Dst)].Pass(p, stages...)
	return stops
}
