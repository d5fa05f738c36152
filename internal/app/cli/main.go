package cli

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"time"

	"nomad-bridge-cni/internal/app/plugin"
	"nomad-bridge-cni/internal/core/attach"
	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/host/helper"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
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
	if os.Args[0] == helper.FollowerName && len(os.Args) == 2 {
		return follow(process, features, model.Key(os.Args[1]))
	}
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

// follow is the process that an ADD leaves to guard a container after the runtime's later plugins. Nobody
// hears it fail, but the next repair does the same work.
func follow(process command.Process, features reconcile.Features, key model.Key) int {
	options := config.Options{Timeout: 5 * time.Minute}
	ctx, cancel := context.WithTimeout(context.Background(), options.Timeout)
	defer cancel()
	h := reconcile.NewHost(features, options, slog.New(slog.DiscardHandler), process.Env, process.Stderr)
	if attach.GuardAfterShaper(ctx, h, key) != nil {
		return 1
	}
	return 0
}
