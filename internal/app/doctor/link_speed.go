package doctor

import (
	"fmt"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/linux/rtnl"
)

// checkLinkSpeed finds a link whose speed is too low for Nomad to place tasks that ask for mbits.
func checkLinkSpeed(x *survey.Survey) {
	// Tun devices report 10 Mbit/s on older kernels, which is also what one task asks for by default.
	const nominal = 10
	mayBeSet := x.Nomad.NetworkSpeed != 0 || x.RequireNomad("network_speed") != nil
	if mayBeSet {
		return
	}
	link, _ := hostnet.Uplink() // checkNetworkMTUs reports a failure.
	if x.Nomad.NetworkInterface != "" {
		// A go-sockaddr template names no link. The library that expands it would slow every CNI call.
		link, _ = rtnl.Host.LinkNamed(x.Nomad.NetworkInterface)
	}
	if link == nil || hostnet.Speed(link) > nominal {
		return
	}
	speed := "no speed"
	if hostnet.Speed(link) > 0 {
		speed = fmt.Sprintf("%d Mbit/s", hostnet.Speed(link))
	}
	x.Report(survey.Finding{
		Severity: survey.Warning,
		Code:     survey.LinkSpeed,
		Cause:    fmt.Sprintf("%s reports %s, so Nomad may refuse to place tasks that ask for mbits", link.Name, speed),
		Fix:      "set network_speed = 1000, or the real figure, in Nomad's client block",
	})
}
