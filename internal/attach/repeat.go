package attach

import (
	"context"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/cnierr"
	"nomad-bridge-cni/internal/conntrack"
	"nomad-bridge-cni/internal/firewall"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/pkg/result"
)

// stands reports whether this ADD repeats one that succeeded, and so needs neither
// the delegates nor the links that the conflist names.
func (a *addition) stands() bool {
	rec, _ := a.Store.Get(ledger.Ready, a.key())
	_, badRequest := a.cfg.Request(a.call.Args)
	return badRequest == nil && rec != nil && !a.Store.Has(ledger.Pending, a.key()) && rec.Sandbox.Is(a.netns.Sandbox) && Verify(rec) == nil
}

// recall returns the attachment's record if it still stands. Otherwise it clears
// away whatever an earlier call left, and returns nil.
func (a *addition) recall(ctx context.Context) (*ledger.Record, error) {
	rec, unfinished, err := a.load(a.key())
	switch {
	case err != nil:
		a.Log.Warn("rebuilding the attachment", "error", err)
		rec, err = a.infer(a.plan, a.netns, true)
		if err != nil {
			return nil, err
		}
	case rec == nil:
		return nil, nil
	case unfinished:
	case !rec.Sandbox.Is(a.netns.Sandbox) && rec.Alive():
		return nil, stillHeld(rec.ContainerID, rec.Advertised())
	case rec.Network.Name != a.cfg.Name && rec.Alive():
		a.noteRefusal(ctx, rec)
		return nil, cnierr.InterfaceExists.Errorf("%s already attaches this container to network %s; choose another CNI_IFNAME, or DEL that first",
			rec.IfName, rec.Network.Name)
	case rec.Sandbox.Is(a.netns.Sandbox) && Verify(rec) == nil:
		return rec, nil
	}
	a.prefer = rec.Addrs()
	// What a delegate cannot undo need not stop a new ADD. An interface that is
	// left does, in build.
	err = a.teardown(ctx, rec, a.call.Netns)
	if cnierr.CodeOf(err) == cnierr.Retry && a.Store.Has(ledger.Ready, a.key()) {
		return nil, err
	}
	a.tolerate("cannot undo all of an earlier call", err)
	return nil, nil
}

// noteRefusal keeps the DEL that follows a refused ADD away from the attachment
// that stands, which has the same container ID and interface name.
func (a *addition) noteRefusal(ctx context.Context, rec *ledger.Record) {
	if !slices.Contains(rec.Refused, a.cfg.Name) {
		rec.Refused = append(rec.Refused, a.cfg.Name)
		a.tolerate("cannot note the refusal", a.locked(ctx, func(h *host) error { return h.Store.Put(ledger.Ready, rec) }))
	}
}

func stillHeld(containerID string, addr netip.Addr) error {
	return cnierr.AddressTaken.Errorf("container %s still has %s in its previous network namespace, which a process or a mount keeps alive; "+
		"a new one would get an address where nothing listens. Stop the container's old processes (see `lsns -t net`), or DEL it first",
		containerID, addr)
}

// repeat serves an ADD for an attachment that stands. It counts as the newest.
func (a *addition) repeat(ctx context.Context, rec *ledger.Record) error {
	before := *rec
	if err := a.refresh(rec); err != nil {
		return err
	}
	var forwards firewall.Forwards
	err := a.locked(ctx, func(h *host) (err error) {
		if err := h.admit(ctx, a.plan, rec); err != nil {
			return err
		}
		rec.Order = now()
		forwards, err = h.publish(ctx, rec, &before)
		return err
	})
	if err == nil {
		a.evictFlows(rec, forwards)
	}
	if err == nil && !slices.Equal(before.Ports.Mappings, rec.Ports.Mappings) {
		a.tolerate("cannot clear stale UDP flows", conntrack.Evict(udpScope(before.Ports.Mappings, rec.Network), misdirected(forwards, rec.Addrs())))
	}
	return err
}

// refresh brings a standing record up to this call's ports and policy, as far as
// that takes no delegate.
func (a *addition) refresh(rec *ledger.Record) error {
	if rec.DropIn != nil || rec.Ports.Opaque || (a.portmap != nil && a.opaquePorts()) {
		a.request.Mappings = rec.Ports.Mappings
	}
	if rec.Network.Revision == a.network.Revision {
		res, err := result.Decode(rec.Result)
		if err != nil {
			return err
		}
		return a.describePolicy(a.plan, rec, a.netns, res)
	}
	if rec.Network.Backend == a.backend && !slices.Equal(rec.Ports.Mappings, a.request.Mappings) {
		a.setPorts(rec)
		a.chooseTargets(rec)
	}
	return nil
}
