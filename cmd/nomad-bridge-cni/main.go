// Command nomad-bridge-cni is a CNI meta-plugin that runs a list of standard
// plugins as one transaction.
package main

import (
	"fmt"
	"os"
	"runtime"

	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/firewall/iptables"
	"nomad-bridge-cni/internal/plugin"
	"nomad-bridge-cni/internal/version"
)

// The main thread stands for the process in /proc, so it must never be lent to a
// container's namespace.
func init() { runtime.LockOSThread() }

func main() {
	if err := iptables.ExtendPath(); err != nil {
		fmt.Fprintln(os.Stderr, err)
	}
	if os.Getenv("CNI_COMMAND") == "" {
		fmt.Println(config.PluginName, "v"+version.Version)
		return
	}
	os.Exit(plugin.Run(plugin.Process{Env: os.Environ(), Getenv: os.Getenv, Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr}))
}
