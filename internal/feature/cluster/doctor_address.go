package cluster

import (
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/feature/cluster/overlay"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/nomad/nomadconfig"
)

// checkNomadsLink warns of a node that has stayed on another link than Nomad's, or has followed its
// peers to one. That link may be a public one.
func (e *examination) checkNomadsLink(m topology.Membership, settings *Settings) {
	name := e.Nomad.NetworkInterface
	chosen := settings.Interface != "" || settings.Address.IsValid() || settings.Advertised
	if chosen || name == "" || name == m.Interface {
		return
	}
	link, _ := rtnl.Host.LinkNamed(name) // A template names none.
	if link == nil || link.Index == rtnl.LoopbackIndex {
		return
	}
	e.Report(survey.Finding{
		Severity: survey.Warning,
		Code:     clusterProblem,
		Network:  m.Network,
		Cause:    fmt.Sprintf("containers' traffic to other nodes takes %s, although Nomad's network_interface is %s", m.Interface, name),
		Fix: fmt.Sprintf("set cluster.interface to %q to keep that; or set it to %q on all nodes at once, and reload their agents",
			m.Interface, name),
	})
}

// suspectNAT returns a finding if there are signs that an address is translated between this node and
// a silent peer, and nil otherwise.
func (e *examination) suspectNAT(m topology.Membership, t trial) *survey.Finding {
	const (
		cause  = "these nodes do not answer through the tunnel, probably because NAT translates %s; a tunnel admits only known addresses"
		reload = ", and run `systemctl reload " + agentName + "`"
		set    = `set cluster.address to the address at which other nodes reach it, or to "advertise" if Nomad advertises that`
	)
	own := m.Self.Endpoint()
	theirs := t.peer.Endpoint()
	advertised := e.foreignAdvertised(own)
	var sign, fix string
	switch {
	case !t.Path.IsTunnel() || overlay.Encrypts(m.Tunnel):
		return nil // A tunnel that knows its peers by their keys takes their packets from any address.
	case isPrivate(theirs) && !isPrivate(own) && !t.hostAnswered:
		sign = fmt.Sprintf("their addresses, which are private and silent, while this node's %s is public", own)
		fix = "on each of them, " + set
	case m.Self.Inside.IsValid() || isPrivate(theirs):
		return nil
	case advertised.IsValid():
		sign = fmt.Sprintf("this node's %s: Nomad advertises %s, which the host does not have", own, advertised)
		fix = fmt.Sprintf("set cluster.address to %q", fromAdvertise)
	case isPrivate(own):
		sign = fmt.Sprintf("this node's %s, which is private, while theirs are public", own)
		fix = "on this node, " + set
	default:
		return nil
	}
	return &survey.Finding{Code: peerSilent, Cause: fmt.Sprintf(cause, sign), Fix: fix + reload}
}

// foreignAdvertised returns the address that Nomad advertises, if it is of own's family and not the host's.
func (e *examination) foreignAdvertised(own netip.Addr) netip.Addr {
	local, err := hostnet.Addrs()
	for _, value := range e.Nomad.Advertise.Values() {
		addr := nomadconfig.AdvertisedAddr(value)
		if !addr.IsGlobalUnicast() {
			continue
		}
		if err == nil && addr.BitLen() == own.BitLen() && !slices.Contains(local, addr) {
			return addr
		}
		break
	}
	return netip.Addr{}
}

// isPrivate reports whether the internet does not route an address.
func isPrivate(addr netip.Addr) bool {
	carrierGradeNAT := netip.MustParsePrefix("100.64.0.0/10")
	return addr.IsPrivate() || carrierGradeNAT.Contains(addr)
}
