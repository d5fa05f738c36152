// Command nomad-bridge-agent mends the host's side of container networks as soon as
// something breaks it, and serves metrics. The plugin never needs it.
package main

import (
	"fmt"
	"os"
	"runtime"

	"nomad-bridge-cni/internal/app/agent/cli"
	"nomad-bridge-cni/internal/core/survey"
	clusteradmin "nomad-bridge-cni/internal/feature/cluster/admin"
	dropinadmin "nomad-bridge-cni/internal/feature/dropin/admin"
	policyadmin "nomad-bridge-cni/internal/feature/policy/admin"
	"nomad-bridge-cni/internal/host/firewall/iptables"
)

// The main thread stands for the process in /proc, so it must never be lent to a
// container's namespace.
func init() { runtime.LockOSThread() }

// checkers lists the features that have checks or metrics.
func checkers() []survey.Checker {
	return []survey.Checker{policyadmin.Feature{}, clusteradmin.Feature{}, dropinadmin.Feature{}}
}

func main() {
	if err := iptables.ExtendPath(); err != nil {
		fmt.Fprintln(os.Stderr, err)
	}
	os.Exit(cli.Run(os.Args[1:], os.Stdout, os.Stderr, checkers()))
}
