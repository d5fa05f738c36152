package attach

import (
	"context"
	"errors"

	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/ledger"
)

// admit heals whatever has drifted, and then checks rec's claim to its ports.
func (h *host) admit(ctx context.Context, p *plan, rec *ledger.Record) error {
	stored := h.Store.Network(p.cfg.Name)
	// A network that is new or has changed is reconciled in prepare.
	prepareFollows := rec.Result == nil && (stored == nil || stored.Revision != p.network.Revision)
	refuse := p.cfg.PortConflict == config.Refuse && len(rec.Ports.Mappings) > 0
	if !h.settled() && (refuse || !prepareFollows) {
		out, err := h.reconcile(ctx, pass{wanted: p.cfg.Name})
		if err != nil {
			return err
		}
		if err := out.errFor(rec.Network); err != nil && !prepareFollows {
			return err
		}
	}
	if h.rulesHold {
		h.admitted = h.seen
	}
	if refuse {
		return h.refusePorts(ctx, rec)
	}
	return nil
}

// prepare makes n the latest description of its network, if it is not, and
// creates what the delegates would otherwise race to create.
func (h *host) prepare(ctx context.Context, n ledger.Network, self ledger.Key) error {
	stored := h.Store.Network(n.Name)
	if stored != nil && stored.Revision == n.Revision {
		return nil
	}
	w, err := h.readWorld()
	if err != nil {
		return err
	}
	retired, err := w.checkPools(n, self)
	if err != nil {
		return err
	}
	if err := checkBridges(n, append(w.descriptions(), retired...)); err != nil {
		return err
	}
	err = h.Store.DeleteDigest()
	for _, idle := range retired {
		err = errors.Join(err, h.Store.DeleteNetwork(idle.Name))
	}
	if stored != nil {
		retired, n.DropIn, n.Companions = append(retired, *stored), stored.DropIn, stored.Companions
	}
	if err := errors.Join(err, h.Store.PutNetwork(n)); err != nil {
		return err
	}
	out, err := h.reconcile(ctx, pass{wanted: n.Name, retired: retired})
	if err != nil {
		return err
	}
	if err := out.errFor(n); err != nil {
		// Later calls on other networks should not keep trying to build this one.
		return errors.Join(err, h.Store.DeleteDigest(), h.Store.DeleteNetwork(n.Name))
	}
	return nil
}

// checkUnique is the last guard against two running containers on one address,
// for IPAM plugins that keep no leases and for leases lost during the call.
func (h *host) checkUnique(ctx context.Context, rec *ledger.Record) error {
	if h.digest == nil {
		if _, err := h.reconcile(ctx, pass{wanted: rec.Network.Name, subject: rec}); err != nil {
			return err
		}
	}
	holders := h.digest.Holders(rec.Network.Name)
	for _, addr := range rec.Addrs() {
		if other := h.holderOf(holders, addr, rec.Key()); other != nil && other.Alive() {
			return errors.Join(addressTaken(addr, other.String()), errDuplicate)
		}
	}
	return nil
}
