package attach

import (
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/cnierr"
	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/hostports"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/plan"
	"nomad-bridge-cni/internal/reconcile"
)

// CheckHostPorts applies portConflict to the host's own sockets, which include those of
// Docker's -p. It refuses the plan's ports, or notes in the plan what to spare and what to
// warn of. running is the attachment's record if it has one already, or nil.
//
// Sockets come and go without the host lock, so it is not needed here.
func CheckHostPorts(h *reconcile.Host, p *plan.Plan, running *model.Attachment) error {
	for _, c := range SpareListeners(h, p) {
		// A repeated ADD takes nothing by keeping a port that it has.
		if running != nil && slices.Contains(running.Ports.Mappings, c.Mapping) {
			continue
		}
		if p.Config.PortConflict != config.Newest {
			return cnierr.PortTaken.Errorf("%s, a service's or that of Docker's -p; stop the program that `ss -lnp 'sport = :%d'` shows, "+
				`choose another port, or set "portConflict": "newest"`, c, c.Mapping.HostPort)
		}
		p.Warnings = append(p.Warnings, fmt.Sprintf(`%s, and only one of the two gets its clients; remove "portConflict": "newest" to fail instead`, c))
	}
	return nil
}

// SpareListeners finds the host's sockets on the plan's ports. By default, one that listens
// on a loopback address alone keeps that address, and the plan notes it as Spared. It
// returns the conflicts that remain.
func SpareListeners(h *reconcile.Host, p *plan.Plan) (remaining []hostports.Conflict) {
	conflicts, err := hostports.Find(p.Mappings(), p.Network.Serves)
	h.Tolerate("cannot tell whether the host uses the ports", err)
	if len(conflicts) == 0 || hostports.CallerReserves() {
		return nil
	}
	maySpare := p.Config.PortConflict == config.SpareHost && p.CanSpare()
	for _, c := range conflicts {
		switch {
		case !maySpare || !c.OnLoopbackAlone():
			remaining = append(remaining, c)
		case c.Socket.Addr().Is4(): // no mapping ever takes ::1
			p.Spared = append(p.Spared, c.Socket.Listener())
		}
	}
	return remaining
}
