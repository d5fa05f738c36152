// Command nomad-cluster-ipam is a CNI IPAM plugin that shares one range of
// addresses across a cluster, through Nomad Variables.
package main

import (
	"log/slog"
	"os"
	"runtime"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/version"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/feature/clusteripam"
)

// The main thread stands for the process in /proc, so it must never be lent to a
// container's namespace.
func init() { runtime.LockOSThread() }

func main() {
	if os.Getenv("CNI_COMMAND") == "" {
		os.Exit(int(clusteripam.RunCommand(command.OwnProcess(), os.Args[1:])))
	}
	plugin := clusteripam.Plugin{Log: slog.New(slog.NewTextHandler(os.Stderr, nil))}
	skel.PluginMainFuncs(plugin.Funcs(), version.All, command.VersionLine(clusteripam.PluginName))
}
