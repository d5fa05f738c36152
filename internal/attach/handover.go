package attach

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/firewall/iptables"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/chain"
	"nomad-bridge-cni/pkg/result"
)

// CanHandOver fails if only our rules let traffic in to Nomad's bridge. That is so
// from a firewall flush until Nomad next writes its own rule, in a chain that is
// not ours to change.
func (e *Engine) CanHandOver(ctx context.Context) error {
	w, err := e.readWorld()
	if err != nil {
		return err
	}
	var segments []model.Subnet
	for _, rec := range w.live {
		if rec.DropIn != nil && slices.ContainsFunc(rec.Network.Chains, func(b model.SharedChains) bool { return b.AdminChain == config.NomadAdminChain }) {
			for _, segment := range rec.Network.Subnets {
				if !slices.ContainsFunc(segments, segment.Same) {
					segments = append(segments, segment)
				}
			}
		}
	}
	for _, segment := range segments {
		family := model.FamilyOf(segment.Prefix.Addr())
		have, _, _ := iptables.List(ctx, family) // if that fails, the stock plugins will say why
		admin, exists := have[iptables.Chain{Table: "filter", Name: config.NomadAdminChain}]
		accepts := slices.ContainsFunc(admin.Rules, func(spec string) bool {
			args := iptables.Split(spec)
			return args.Value("-o") == segment.Link && args.Value("-j") == "ACCEPT"
		})
		if exists && !accepts && mayDrop(have) {
			err = errors.Join(err, fmt.Errorf("without our rules nothing would let traffic in to bridge %s, because Nomad's own rule is gone; "+
				"first run `%s -A %s -o %s -d %s -j ACCEPT`", segment.Link, iptables.Program(family), config.NomadAdminChain, segment.Link, segment.Prefix))
		}
	}
	return err
}

// mayDrop reports whether the filter table may stop a forwarded packet.
func mayDrop(have iptables.Listing) bool {
	forward := have[iptables.Chain{Table: "filter", Name: "FORWARD"}]
	return forward.Policy == "DROP" || slices.ContainsFunc(forward.Rules, func(spec string) bool {
		return !slices.Contains([]string{"ACCEPT", "CNI-FORWARD"}, iptables.Split(spec).Value("-j"))
	})
}

// HandOver gives every drop-in attachment to the stock plugins, and returns the
// running containers' IDs. Each gets the rules that stock would have written
// before ours go, so no packet is lost, and stock's CHECK and DEL find what they
// expect. Call it once the runtime no longer reaches the drop-in.
func (e *Engine) HandOver(ctx context.Context) (handed []string, err error) {
	if err := e.Store.Create(); err != nil {
		return nil, err
	}
	e.sweep(ctx, "")
	w, err := e.readWorld()
	if err != nil {
		return nil, err
	}
	// Newest first, since under stock the first rule for a port keeps it.
	for _, rec := range slices.Concat(w.live, w.pending, w.dead) {
		if rec.DropIn == nil {
			continue
		}
		if ctx.Err() != nil {
			return handed, errors.Join(err, context.Cause(ctx))
		}
		running, handErr := e.handOver(ctx, rec.Key())
		if handErr != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", rec, handErr))
		} else if running {
			handed = append(handed, rec.ContainerID)
		}
	}
	if err != nil {
		return handed, err
	}
	return handed, e.locked(ctx, func(h *host) error {
		err := h.Store.DeleteDigest()
		for _, n := range w.networks {
			if n.DropIn {
				err = errors.Join(err, h.Store.DeleteNetwork(n.Name))
			}
		}
		out, reconcileErr := h.reconcile(ctx, pass{handedOver: true})
		if reconcileErr != nil {
			return reconcileErr
		}
		return errors.Join(err, out.err())
	})
}

func (e *Engine) handOver(ctx context.Context, key ledger.Key) (running bool, err error) {
	held, err := e.lockAttachment(ctx, key)
	if err != nil {
		return false, err
	}
	defer held.Remove()
	rec, unfinished, err := e.load(key)
	if rec == nil {
		return false, err
	}
	if unfinished || !rec.Alive() {
		return false, e.teardown(ctx, rec, "")
	}
	res, err := result.Decode(rec.Result)
	if err != nil {
		return false, err
	}
	for _, entry := range rec.DropIn[1:] {
		entry = maps.Clone(entry)
		config.Set(entry, "name", rec.Network.Name)
		config.Set(entry, "runtimeConfig", config.Object{"portMappings": config.Marshal(withoutFlush(rec.Ports.Mappings))})
		// Those that we could not serve have been run already.
		if entry.Type() == config.TypePortmap && rec.Ports.Opaque {
			continue
		}
		step := chain.Step{Type: entry.Type(), IfName: rec.IfName, Config: config.Marshal(entry)}
		if _, err := e.runner(rec, rec.Sandbox.Path).Add(ctx, []chain.Step{step}, res); err != nil {
			// Its rollback may have taken rules that are ours as well.
			ctx, cancel := e.afterwards(ctx)
			defer cancel()
			return false, errors.Join(err, e.locked(ctx, func(h *host) error { _, err := h.reconcile(ctx, pass{}); return err }))
		}
	}
	for _, segment := range rec.Network.Subnets {
		if segment.Masquerade {
			if err := iptables.AddStockMasquerade(ctx, rec.Owner(), rec.Interfaces[0].Addrs); err != nil {
				return false, err
			}
			break
		}
	}
	// Its rules of ours count as an orphan's now, and stay until the last step.
	return true, e.locked(ctx, func(h *host) error {
		return errors.Join(h.Store.DeleteDigest(), h.Store.Delete(ledger.Ready, key))
	})
}

// DropInPath returns the plugin directories through which drop-in attachments
// were made, in the runtime's order.
func (e *Engine) DropInPath() (dirs []string, err error) {
	records, _, err := e.Store.All(ledger.Ready)
	for _, rec := range records {
		for _, dir := range rec.Path {
			if rec.DropIn != nil && !slices.Contains(dirs, dir) {
				dirs = append(dirs, dir)
			}
		}
	}
	return dirs, err
}
