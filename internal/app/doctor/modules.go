package doctor

import (
	"fmt"

	"nomad-bridge-cni/internal/core/survey"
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
				continue // The module is loaded, or the kernel loads it on first use.
			}
			x.Report(f)
		}
	}
	checkGuardModules(x, frozen == "1")
	if sysctl.Bridge.State() == sysctl.Unloaded && frozen != "1" {
		x.Report(survey.Finding{
			Severity: survey.Warning,
			Code:     survey.ModuleMissing,
			Cause:    `the bridge module is not loaded, so a Nomad agent that starts now may not place mode = "bridge" jobs`,
			Fix:      x.CommandOnFiles("init"),
		})
	}
}

// checkGuardModules finds a kernel on which a flush of the firewall would lift the guards. frozen
// says that no more modules can be loaded.
func checkGuardModules(x *survey.Survey, frozen bool) {
	if len(x.Networks) == 0 {
		return
	}
	for _, module := range sysctl.GuardModules() {
		state := module.State()
		if state == sysctl.Missing || (state == sysctl.Unloaded && frozen) {
			x.Report(survey.Finding{
				Severity: survey.Warning,
				Code:     survey.ModuleMissing,
				Cause:    fmt.Sprintf("without the %s module, a flush of the firewall may open the host's 127.0.0.0/8 to containers", module),
				Fix:      "install the running kernel's modules, or allow that one; then " + x.CommandOnFiles("init"),
			})
		}
	}
}
