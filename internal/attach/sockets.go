package attach

import (
	"slices"

	"nomad-bridge-cni/internal/cnierr"
	"nomad-bridge-cni/internal/hostports"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/reconcile"
)

// checkSockets refuses the ports of rec that a socket of the host's has, or warns of
// them. Sockets come and go without the host lock, so it is not needed here.
func checkSockets(h *reconcile.Host, rec *model.Attachment) error {
	conflicts, err := hostports.Find(rec.Ports.Mappings, rec.Network.Serves)
	h.Tolerate("cannot tell whether the host uses the ports", err)
	if len(conflicts) == 0 || hostports.CallerReserves() {
		return nil
	}
	// A repeated ADD takes nothing by keeping a port that it has.
	old, _ := h.Store.Get(ledger.Ready, rec.Key())
	for _, c := range conflicts {
		switch {
		case old != nil && slices.Contains(old.Ports.Mappings, c.Mapping):
		case rec.Network.RefusePorts:
			return cnierr.PortTaken.Errorf("%s, a service's or that of Docker's -p; stop the program that `ss -lnp 'sport = :%d'` shows, "+
				`choose another port, or set "portConflict": "newest"`, c, c.Mapping.HostPort)
		default:
			rec.Warnf(`%s, and only one of the two gets its clients; set "portConflict": "refuse" to fail instead`, c)
		}
	}
	return nil
}
