// Command nomad-bridge-cni is a CNI meta-plugin that runs a list of standard
// plugins as one transaction, and with a subcommand the operator's tool.
package main

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"nomad-bridge-cni/internal/app/cli"
	"nomad-bridge-cni/internal/app/plugin"
	"nomad-bridge-cni/internal/core/command"
	clusteradmin "nomad-bridge-cni/internal/feature/cluster/admin"
	"nomad-bridge-cni/internal/feature/dropin"
	dropinadmin "nomad-bridge-cni/internal/feature/dropin/admin"
	policyadmin "nomad-bridge-cni/internal/feature/policy/admin"
	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/host/helper"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model/config"
)

// features lists the optional parts of the plugin. None of them may link net/http, which every call would have to load.
func features() []command.Feature {
	return []command.Feature{policyadmin.Feature{}, clusteradmin.Feature{}, dropinadmin.Feature{}}
}

func main() {
	if os.Args[0] == helper.Name {
		if helper.Main(ledger.Store{Dir: ledger.DefaultDir}) != nil {
			os.Exit(1)
		}
		return
	}
	if err := iptables.ExtendPath(); err != nil {
		fmt.Fprintln(os.Stderr, err)
	}
	process := command.OwnProcess()
	name := filepath.Base(os.Args[0])
	called := os.Getenv("CNI_COMMAND") != ""
	standIn := slices.Contains(dropin.Steps, name)
	switch {
	case standIn && called:
		os.Exit(plugin.RunAs(os.Args[0], plugin.Process(process)))
	case standIn:
		fmt.Println(dropin.About(name))
	case called:
		os.Exit(plugin.Run(plugin.Process(process)))
	case len(os.Args) < 2:
		fmt.Println(command.VersionLine(config.PluginName))
	default:
		os.Exit(int(cli.Run(process, os.Args[1:], features())))
	}
}
