package cli

import (
	"fmt"
	"os"

	"nomad-bridge-cni/internal/app/plugin"
	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/host/helper"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model/config"
)

// Main is the whole of nomad-bridge-cni with these features, and returns the exit status. The one
// binary is a CNI plugin, that plugin's helper process, and the operator's tool.
func Main(features reconcile.Features) int {
	if os.Args[0] == helper.Name {
		if helper.Main(ledger.Store{Dir: ledger.DefaultDir}) != nil {
			return 1
		}
		return 0
	}
	if err := iptables.ExtendPath(); err != nil {
		fmt.Fprintln(os.Stderr, err)
	}
	features = refusingAbsent(features)
	process := command.OwnProcess() // its environment, which the delegates get, has that PATH
	status, served := plugin.Serve(plugin.Process{Process: process, Features: features}, os.Args[0])
	if served {
		return status
	}
	if len(os.Args) < 2 {
		fmt.Fprintln(process.Stdout, command.VersionLine(config.PluginName))
		return 0
	}
	return int(Run(process, os.Args[1:], features))
}
