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
	"nomad-bridge-cni/internal/core/survey"
	clusteradmin "nomad-bridge-cni/internal/feature/cluster/admin"
	"nomad-bridge-cni/internal/feature/dropin"
	dropinadmin "nomad-bridge-cni/internal/feature/dropin/admin"
	policyadmin "nomad-bridge-cni/internal/feature/policy/admin"
	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/host/helper"
	"nomad-bridge-cni/internal/host/ledger"
)

// growStack gives the goroutine at once all the stack that a call needs. Otherwise it is
// doubled and copied several times, each time with more frames to look up.
//
//go:noinline
func growStack() byte {
	var room [40 << 10]byte
	return room[len(os.Args)%len(room)]
}

// checkers lists the features that have checks or metrics.
func checkers() []survey.Checker {
	return []survey.Checker{policyadmin.Feature{}, clusteradmin.Feature{}, dropinadmin.Feature{}}
}

func main() {
	if os.Args[0] == helper.Name {
		if helper.Main(ledger.Store{Dir: ledger.DefaultDir}) != nil {
			os.Exit(1)
		}
		return
	}
	growStack()
	if err := iptables.ExtendPath(); err != nil {
		fmt.Fprintln(os.Stderr, err)
	}
	process := plugin.Process{Env: os.Environ(), Getenv: os.Getenv, Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr, Exit: os.Exit}
	name, called := filepath.Base(os.Args[0]), os.Getenv("CNI_COMMAND") != ""
	switch standIn := slices.Contains(dropin.Steps, name); {
	case standIn && called:
		os.Exit(plugin.RunAs(os.Args[0], process))
	case standIn:
		fmt.Println(dropin.About(name))
	case called:
		os.Exit(plugin.Run(process))
	case len(os.Args) < 2:
		fmt.Println(cli.VersionLine())
	default:
		os.Exit(cli.Run(process, os.Args[1:], checkers()))
	}
}
