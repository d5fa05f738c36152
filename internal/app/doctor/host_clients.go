package doctor

import (
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/host/trace"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

const hostClients = "the host's own clients of mapped ports (such as health checks)"

var (
	localhost = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	natOutput = iptables.Chain{Table: "nat", Name: "OUTPUT"}
)

// checkHostClients follows the host's own connections to mapped ports, such as health checks.
// They meet the output and input hooks, which no other client does.
func checkHostClients(x *survey.Survey, family model.Family) {
	for _, c := range x.Containers {
		for _, addr := range c.Addrs {
			if model.FamilyOf(addr) == family && len(c.Ports) > 0 {
				checkHostClientsOf(x, c, addr)
			}
		}
	}
}

func checkHostClientsOf(x *survey.Survey, c survey.Container, addr netip.Addr) {
	wiring, _ := x.WiringOf(c, addr) // checkRecords reports a lost link.
	if wiring.Link == nil {
		return
	}
	hostAddress := x.HostAddress(addr, wiring.Link)
	for _, port := range c.PortsAt(addr) {
		for _, asked := range addressesToAsk(c, port, hostAddress) {
			way := portWay{Survey: x, fw: x.Firewalls[model.FamilyOf(addr)], c: c, port: port, link: wiring.Link.Name}
			way.clients = "from the host to " + asked.String()
			way.checkHostClient(asked)
		}
	}
}

// addressesToAsk returns those at which a port is meant to answer the host itself.
func addressesToAsk(c survey.Container, port survey.Port, hostAddress netip.Addr) []netip.Addr {
	candidates := []netip.Addr{hostAddress, localhost}
	if port.Specific() {
		candidates = []netip.Addr{port.HostIP}
	}
	// Linux routes only IPv4's loopback addresses off the host, and only if they are masqueraded.
	servesLoopback := port.To.Addr().Is4() && (c.Record == nil || c.Record.Ports.SNAT != portmap.SNATNone)
	return slices.DeleteFunc(candidates, func(addr netip.Addr) bool {
		if addr.IsLoopback() {
			return !servesLoopback
		}
		return !addr.IsValid() || (port.Specific() && !hostnet.IsLocal(addr))
	})
}

// checkHostClient follows a connection from the host to one of its own addresses, and back.
func (w portWay) checkHostClient(asked netip.Addr) {
	request := trace.Packet{
		IPv6: asked.Is6(), FromHost: true, ToHost: true, Out: "lo",
		Src: asked, Dst: asked, Protocol: w.port.Protocol, Port: w.port.HostPort,
	}
	if asked.IsLoopback() {
		request.Src = localhost
	}
	request, stops := w.fw.Pass(request, trace.Output)
	for _, stop := range stops {
		culprit, fix := survey.BlameRule(stop)
		w.reportHostBlocked(stop, culprit+" drops "+hostClients, fix)
	}
	mark, mapped := w.mapHostClient(request)
	if !mapped {
		return
	}

	sent, stops := w.leaveHost(request, mark)
	if asked.IsLoopback() {
		w.checkMasquerading(sent, mark)
	}
	for _, stop := range stops {
		_, unmarkedStops := w.leaveHost(request, 0)
		if !slices.Contains(unmarkedStops, stop) {
			w.reportDropOfMark(stop, mark)
			continue
		}
		culprit, fix := survey.BlameHostRequests(stop, w.SubnetOf(sent.Dst))
		w.reportHostBlocked(stop, culprit+" drops "+hostClients, fix)
	}

	_, stops = w.fw.Pass(sent.Reply(), trace.Input)
	for _, stop := range stops {
		culprit, fix := survey.BlameHostReplies(stop, w.SubnetOf(sent.Dst))
		w.reportHostBlocked(stop, culprit+" drops the replies to "+hostClients, fix)
	}
}

// mapHostClient reports whether the port mappings send a request to the container, and with
// which mark. If another rule is in their way, that is a finding.
func (w portWay) mapHostClient(request trace.Packet) (mark uint32, mapped bool) {
	rival := w.fw.Translator(request, trace.MappingPriority(w.port.Backend))
	if rival != "" && !w.c.HasOpaquePorts() {
		cause := rival + " takes " + hostClients + " first"
		w.found(survey.Error, survey.RulesShadowed, cause, "stop the program that has the port, or delete that rule")
		return 0, false
	}
	if w.port.Backend != model.IPTables {
		return 0, true
	}
	p, end := w.fw.Current.Follow(natOutput, request)
	if end.Chain.Name != w.c.ChainName("DN-") {
		w.explainUnmapped(request, end)
		return 0, false
	}
	return p.Mark.Value & markBit(w.c), true
}

// explainUnmapped reports why iptables does not send a request to the container. end is where it went instead.
func (w portWay) explainUnmapped(request trace.Packet, end trace.Fate) {
	rules := w.fw.Current
	outside := trace.Packet{
		IPv6: request.IPv6, ToHost: true, In: w.Arrival(w.port.HostIP),
		Dst: request.Dst, Protocol: request.Protocol, Port: request.Port,
	}
	_, outsideEnd := rules.Follow(iptables.Chain{Table: "nat", Name: "PREROUTING"}, outside)
	// What stops every client, or is known to the reconciler, has been reported already.
	reported := outsideEnd.Chain.Name != w.c.ChainName("DN-") || (w.c.Record != nil && w.Drifted(model.Missing))
	switch {
	case reported:
	case end.Spec != "":
		cause := fmt.Sprintf("%s chain %s takes %s first", rules.Program, end.Chain, hostClients)
		fix := "stop the program that has the port, or: " + survey.IPTablesCommand(rules.Program, "-D", end.Chain, end.Spec)
		w.found(survey.ErrorIf(!end.Doubtful), survey.RulesShadowed, cause, fix)
	// If the jump is in place, portmap's own conditions turn the host away, which is meant.
	case !rules.Jumps(natOutput.Name, portmap.DNATChain):
		cause := fmt.Sprintf("nothing in %s chain %s leads to the port mappings", rules.Program, natOutput)
		fix := survey.IPTablesCommand(rules.Program, "-A", natOutput, "-m addrtype --dst-type LOCAL -j "+portmap.DNATChain)
		w.found(survey.Error, survey.RulesMissing, cause, fix)
	}
}

// leaveHost takes a request from the port mappings to where its source is translated. The rest
// of the output hook still sees it bound for lo, although the kernel has routed it anew.
func (w portWay) leaveHost(request trace.Packet, mark uint32) (trace.Packet, []trace.Stop) {
	p, onOutput := w.fw.Pass(request.MapTo(w.port.To, mark), trace.OutputTranslated)
	p.Out = w.link
	p, onDeparture := w.fw.Pass(p, trace.Departure)
	return p, slices.Concat(onOutput, onDeparture)
}

func (w portWay) reportHostBlocked(stop trace.Stop, cause, fix string) {
	if stop.Doubtful() {
		w.clients += ", unless an earlier rule allows it"
	}
	w.found(survey.ErrorIf(!stop.Doubtful()), survey.HostBlocked, cause, fix, survey.FixNotes(stop)...)
}
