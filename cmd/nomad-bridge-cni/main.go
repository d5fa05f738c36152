// Command nomad-bridge-cni is a CNI meta-plugin that runs a list of standard
// plugins as one transaction, and with a subcommand the operator's tool.
package main

import (
	"os"

	"nomad-bridge-cni/internal/app/cli"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/dropin"
	"nomad-bridge-cni/internal/feature/policy"
	"nomad-bridge-cni/internal/feature/services"
)

// features lists the optional parts of the plugin. None of them may link net/http, which every call would have to load.
func features() reconcile.Features {
	return reconcile.Features{policy.Feature{}, cluster.Feature{}, services.Feature{}, dropin.Feature{}}
}

func main() { os.Exit(cli.Main(features())) }
