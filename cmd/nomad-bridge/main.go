// Command nomad-bridge looks at a whole cluster's networks, and pushes its policy, from any machine that can
// reach Nomad's API.
package main

import (
	"os"

	"nomad-bridge-cni/internal/app/tool"
	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/toolcommand"
	cluster "nomad-bridge-cni/internal/feature/cluster/remote"
	policy "nomad-bridge-cni/internal/feature/policy/remote"
	services "nomad-bridge-cni/internal/feature/services/remote"
)

// features lists the optional parts of the tool. Each must build on every system.
func features() []toolcommand.Commander {
	return []toolcommand.Commander{cluster.Feature{}, policy.Feature{}, services.Feature{}}
}

func main() { os.Exit(int(tool.Run(command.OwnProcess(), os.Args[1:], features()))) }
