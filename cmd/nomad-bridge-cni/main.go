// Command nomad-bridge-cni is a CNI meta-plugin that runs a list of standard
// plugins as one transaction, and with a subcommand the operator's tool.
package main

import (
	"fmt"
	"os"
	"runtime"

	"nomad-bridge-cni/internal/cli"
	"nomad-bridge-cni/internal/firewall/iptables"
	"nomad-bridge-cni/internal/plugin"
)

// The main thread stands for the process in /proc, so it must never be lent to a
// container's namespace.
func init() { runtime.LockOSThread() }

func main() {
	if err := iptables.ExtendPath(); err != nil {
		fmt.Fprintln(os.Stderr, err)
	}
	process := plugin.Process{Env: os.Environ(), Getenv: os.Getenv, Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr}
	switch {
	case os.Getenv("CNI_COMMAND") != "":
		os.Exit(plugin.Run(process))
	case len(os.Args) < 2:
		fmt.Println(cli.VersionLine())
	default:
		os.Exit(cli.Run(process, os.Args[1:]))
	}
}
