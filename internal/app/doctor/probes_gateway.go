package doctor

import (
	"net/netip"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/host/trace"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/linux/sysctl"
	"nomad-bridge-cni/pkg/result"
)

// toGateway returns the paths from inside the container. The caller sets the namespace that they are sent from.
func (e endpoint) toGateway() (trials []*trial) {
	gateway := e.gateway()
	for _, path := range []ProbePath{ToGateway, ToGatewayFullSize} {
		t := e.trial(path, netip.AddrPortFrom(gateway, 0))
		t.Result, t.Note = e.judgePing(gateway)
		if t.Result == "" {
			t.excuse = e.ignoresPings(gateway)
		}
		trials = append(trials, t)
	}
	return trials
}

// judgePing returns the result of a ping to the gateway that must not be sent, or "" if it may be.
func (e endpoint) judgePing(gateway netip.Addr) (result trace.Result, note string) {
	switch {
	case !gateway.IsValid():
		return Skipped, "no gateway is known"
	case e.Link == nil && e.meantForHost():
		return Astray, "the host has no route back"
	case e.Link == nil || !hostnet.IsLocal(gateway):
		return Skipped, "the gateway is not this host"
	case !e.routesToContainer(rtnl.Query{Src: gateway, Dst: e.addr}):
		return Astray, "the host would not answer out of " + e.Link.Name
	}
	// A ping that is meant to be dropped would only add to the job's count of drops.
	if reason := e.FeatureDropsPing(e.addr, gateway); reason != "" {
		return Closed, reason
	}
	return "", ""
}

// gateway returns the one in the ADD's result. Stock plugins keep no result, so for their
// containers it is the host's address on the container's link.
func (e endpoint) gateway() netip.Addr {
	if e.c.Record == nil {
		return survey.AddressOn(e.Link, e.addr)
	}
	res, err := result.Decode(e.c.Record.Result)
	if err != nil {
		return netip.Addr{}
	}
	for _, ip := range res.IPs {
		if ip.Address.IP.Equal(e.addr.AsSlice()) {
			gateway, _ := netip.AddrFromSlice(ip.Gateway)
			return gateway.Unmap()
		}
	}
	return netip.Addr{}
}

// ignoresPings says why the host does not answer the container's pings, if that is its
// operator's choice. Its containers work none the worse for it.
func (e endpoint) ignoresPings(gateway netip.Addr) string {
	key := sysctl.Key("net/ipv6/icmp/echo_ignore_all")
	if gateway.Is4() {
		key = "net/ipv4/icmp_echo_ignore_all"
	}
	if value, _ := key.Get(); value == "1" { // Old kernels lack the sysctl for IPv6.
		return string(key) + " is 1"
	}
	ping := trace.Packet{IPv6: gateway.Is6(), In: e.Link.Name, Src: e.addr, Dst: gateway, ToHost: true}
	if _, stops := e.fw.Pass(ping, trace.Input); len(stops) > 0 {
		culprit, _ := survey.BlameRule(stops[0])
		return culprit + " drops pings"
	}
	return ""
}
