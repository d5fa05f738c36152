package doctor

import (
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/hostports"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// checkHostSockets finds the host's sockets on mapped ports, whichever of the two came first.
func checkHostSockets(x *survey.Survey) {
	var mappings []portmap.Mapping
	owners := map[portmap.Mapping]survey.Container{}
	for _, c := range x.Containers {
		for _, p := range c.Ports {
			mappings = append(mappings, p.Mapping)
			owners[p.Mapping] = c
		}
	}
	// Each of these mappings has an address, and so one family.
	conflicts, err := hostports.Find(mappings, func(model.Family) bool { return true })
	x.Failed("look for sockets on mapped ports", err)
	holders := hostports.Holders(conflicts)
	for _, conflict := range conflicts {
		c := owners[conflict.Mapping]
		if !isSpared(c, conflict) {
			reportContested(x, c, conflict, holders[conflict.Socket.Inode])
		}
	}
}

// reportContested takes the processes that hold the socket, as far as they are known.
func reportContested(x *survey.Survey, c survey.Container, conflict hostports.Conflict, holders []hostports.Process) {
	rivals := slices.DeleteFunc(slices.Clone(holders), func(p hostports.Process) bool { return p.Reserves(c.ContainerID) })
	if len(holders) > 0 && len(rivals) == 0 {
		return // The socket only keeps the port free for this very container.
	}
	port := conflict.Socket.Port()
	who, fix := describeRival(rivals, port)
	fix += ", or give the job another; reserved_ports in Nomad's client block keeps jobs off it"
	refused := c.Record != nil && c.Record.Network.RefusePorts
	if c.Record != nil && conflict.OnLoopbackAlone() && !refused {
		fix = "nomad alloc stop " + c.ContainerID + ` # unless "portConflict" is set, its replacement leaves that address to the host`
	}
	x.Report(survey.Finding{
		Severity: survey.ErrorIf(refused),
		Code:     survey.PortContested,
		Network:  c.Network,
		Cause:    fmt.Sprintf("%s has host port %d too, and only one of the two gets its clients", who, port),
		Details:  []string{fmt.Sprintf("%s of %s, and the socket %s", survey.Port{Mapping: conflict.Mapping}, c, conflict.Socket)},
		Fix:      fix,
	})
}

// describeRival names the first of the processes on a port, and says how to take it off the port.
func describeRival(rivals []hostports.Process, port uint16) (who, fix string) {
	switch {
	case len(rivals) == 0:
		return "a program on the host", fmt.Sprintf("stop what `ss -lnp 'sport = :%d'` shows", port)
	case rivals[0].IsDocker():
		return "Docker's -p", fmt.Sprintf("stop the container that `docker ps` shows on port %d", port)
	}
	return rivals[0].String(), "move " + rivals[0].Name + " to another port"
}

// isSpared reports whether the socket keeps its clients, and the container gets all others.
func isSpared(c survey.Container, conflict hostports.Conflict) bool {
	if c.Record == nil || !conflict.OnLoopbackAlone() {
		return false
	}
	return conflict.Socket.Addr().Is6() || slices.Contains(c.Record.Ports.Spared, conflict.Socket.Listener())
}
