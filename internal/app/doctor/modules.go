package doctor

import (
	"fmt"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/linux/sysctl"
	"nomad-bridge-cni/internal/model/config"
)

// checkModules finds kernel modules that the networks need and cannot have.
func checkModules(x *survey.Survey) {
	frozen, _ := sysctl.Key("kernel/modules_disabled").Get()
	for _, n := range x.Networks {
		for _, module := range sysctl.NeededModules(n.Config) {
			f := survey.Finding{Severity: survey.Error, Code: survey.ModuleMissing, Network: n.Config.Name}
			switch state := module.State(); {
			case state == sysctl.Missing:
				f.Cause = fmt.Sprintf("the running kernel has no %s module", module)
				f.Fix = "install the running kernel's modules, or reboot if it was upgraded; then " + x.CommandOnFiles("init")
			case state == sysctl.Unloaded && frozen == "1":
				f.Cause = fmt.Sprintf("the %s module is not loaded, and kernel.modules_disabled forbids that now", module)
				f.Fix = fmt.Sprintf("echo %s >>/etc/modules-load.d/%s.conf, and reboot", module, config.PluginName)
			default:
				continue // the kernel loads it on first use
			}
			x.Report(f)
		}
	}
	if sysctl.Bridge.State() == sysctl.Unloaded && frozen != "1" {
		x.Report(survey.Finding{Severity: survey.Warning, Code: survey.ModuleMissing, Fix: x.CommandOnFiles("init"),
			Cause: `the bridge module is not loaded, so a Nomad agent that starts now may not place mode = "bridge" jobs`})
	}
}

// checkLinkSpeed looks at the link that Nomad fingerprints.
func checkLinkSpeed(x *survey.Survey) {
	// What tun devices claim on older kernels, and a task's default demand.
	const nominal = 10
	mayBeSet := x.Nomad.NetworkSpeed != 0 || x.RequireNomad("network_speed") != nil
	if mayBeSet {
		return
	}
	link, _ := hostnet.Uplink() // CheckNetworks reports a failure
	if x.Nomad.NetworkInterface != "" {
		// A go-sockaddr template names no link. The library that expands it would slow every CNI call.
		link, _ = rtnl.Host.LinkNamed(x.Nomad.NetworkInterface)
	}
	if link == nil || hostnet.Speed(link) > nominal {
		return
	}
	claim := "no speed"
	if hostnet.Speed(link) > 0 {
		claim = fmt.Sprintf("%d Mbit/s", hostnet.Speed(link))
	}
	x.Report(survey.Finding{Severity: survey.Warning, Code: survey.LinkSpeed, Fix: "set network_speed = 1000, or the real figure, in Nomad's client block",
		Cause: fmt.Sprintf("%s reports %s, so Nomad may refuse to place tasks that ask for mbits", link.Name, claim)})
}
