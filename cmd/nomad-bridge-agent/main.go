// Command nomad-bridge-agent mends the host's side of container networks as soon as
// something breaks it, and serves metrics. The plugin never needs it.
package main

import (
	"fmt"
	"os"
	"runtime"

	"nomad-bridge-cni/internal/app/agent"
	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/cluster/member"
	"nomad-bridge-cni/internal/feature/clusteripam"
	"nomad-bridge-cni/internal/feature/dropin"
	"nomad-bridge-cni/internal/feature/policy/census"
	"nomad-bridge-cni/internal/feature/services/serve"
	"nomad-bridge-cni/internal/host/firewall/iptables"
)

// The main thread stands for the process in /proc, so it must never be lent to a
// container's namespace.
func init() { runtime.LockOSThread() }

// features lists the optional parts of the agent.
func features() reconcile.Features {
	return reconcile.Features{census.NewFeature(), member.Feature{}, serve.NewFeature(), dropin.Feature{}, clusteripam.Feature{}}
}

func main() {
	if err := iptables.ExtendPath(); err != nil {
		fmt.Fprintln(os.Stderr, err)
	}
	os.Exit(int(agent.Run(command.OwnProcess(), os.Args[1:], features())))
}
