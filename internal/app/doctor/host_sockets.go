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
			mappings, owners[p.Mapping] = append(mappings, p.Mapping), c
		}
	}
	// Each of these mappings has an address, and so one family.
	conflicts, err := hostports.Find(mappings, func(model.Family) bool { return true })
	x.Failed("look for sockets on mapped ports", err)
	holders := hostports.Holders(conflicts)
	for _, conflict := range conflicts {
		c, all := owners[conflict.Mapping], holders[conflict.Socket.Inode]
		if isSpared(c, conflict) {
			continue
		}
		rivals := slices.DeleteFunc(slices.Clone(all), func(p hostports.Process) bool { return p.Reserves(c.ContainerID) })
		who, fix := "a program on the host", fmt.Sprintf("stop what `ss -lnp 'sport = :%d'` shows", conflict.Socket.Port())
		switch {
		case len(rivals) > 0 && rivals[0].IsDocker():
			who, fix = "Docker's -p", fmt.Sprintf("stop the container that `docker ps` shows on port %d", conflict.Socket.Port())
		case len(rivals) > 0:
			who, fix = rivals[0].String(), "move "+rivals[0].Name+" to another port"
		case len(all) > 0:
			continue
		}
		fix += ", or give the job another; reserved_ports in Nomad's client block keeps jobs off it"
		if c.Record != nil && conflict.OnLoopbackAlone() && !c.Record.Network.RefusePorts {
			fix = "nomad alloc stop " + c.ContainerID + ` # unless "portConflict" is set, its replacement leaves that address to the host`
		}
		x.Report(survey.Finding{Severity: survey.ErrorIf(c.Record != nil && c.Record.Network.RefusePorts), Code: survey.PortContested, Network: c.Network,
			Cause:   fmt.Sprintf("%s has host port %d too, and only one of the two gets its clients", who, conflict.Socket.Port()),
			Details: []string{fmt.Sprintf("%s of %s, and the socket %s", survey.Port{Mapping: conflict.Mapping}, c, conflict.Socket)},
			Fix:     fix})
	}
}

// isSpared reports whether the socket keeps its clients, and the container gets all others.
func isSpared(c survey.Container, conflict hostports.Conflict) bool {
	if c.Record == nil || !conflict.OnLoopbackAlone() {
		return false
	}
	return conflict.Socket.Addr().Is6() || slices.Contains(c.Record.Ports.Spared, conflict.Socket.Listener())
}
