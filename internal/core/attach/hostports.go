package attach

import (
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/hostports"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/plan"
)

// CheckHostPorts applies portConflict to the host's own sockets, which include those of
// Docker's -p. It refuses the plan's ports, or notes in the plan what to spare and what to
// warn of. running is the attachment's record if it has one already, or nil.
//
// Sockets come and go without the host lock, so it is not needed here.
func CheckHostPorts(h *reconcile.Host, p *plan.Plan, running *model.Attachment) error {
	spared, conflicts := SortListeners(h, p)
	p.Spared = spared
	// An allocation that is attached again had its ports before any such socket.
	reattached := p.Call.Reattach != nil && p.Config.PortConflict == config.SpareHost
	refuses := p.Config.PortConflict != config.Newest && !reattached
	for _, c := range conflicts {
		// A repeated ADD takes nothing by keeping a port that it has.
		if running != nil && slices.Contains(running.Ports.Mappings, c.Mapping) {
			continue
		}
		if refuses {
			return cnierr.PortTaken.Errorf("%s, a service's or that of Docker's -p; choose another port, move the program that "+
				"`ss -lnp 'sport = :%d'` shows, "+`or set "portConflict": "newest"`, c, c.Mapping.HostPort)
		}
		p.Warnings = append(p.Warnings, fmt.Sprintf("%s, and only one of the two gets its clients; give one of them another port", c))
	}
	return nil
}

// SortListeners finds the host's sockets on the plan's ports. By default, one that listens on
// a loopback address alone is spared, and keeps that address. The rest remain conflicts.
func SortListeners(h *reconcile.Host, p *plan.Plan) (spared []model.Listener, remaining []hostports.Conflict) {
	conflicts, err := hostports.Find(p.Mappings(), p.Network.Serves)
	h.Tolerate("cannot tell whether the host uses the ports", err)
	if len(conflicts) == 0 || hostports.CallerReserves() {
		return nil, nil
	}
	maySpare := p.Config.PortConflict == config.SpareHost && p.CanSpare()
	for _, c := range conflicts {
		switch {
		case !maySpare || !c.OnLoopbackAlone():
			remaining = append(remaining, c)
		case c.Socket.Addr().Is4(): // no mapping ever takes ::1
			spared = append(spared, c.Socket.Listener())
		}
	}
	return spared, remaining
}
