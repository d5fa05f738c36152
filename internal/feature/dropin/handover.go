package dropin

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/core/detach"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/plan"
	"nomad-bridge-cni/pkg/chain"
	"nomad-bridge-cni/pkg/result"
)

// UsedPath returns the plugin directories through which drop-in attachments were made,
// in the runtime's order.
func UsedPath(store ledger.Store) (dirs []string, err error) {
	records, _, err := store.All(ledger.Ready)
	for _, rec := range records {
		for _, dir := range rec.Path {
			if rec.Note != nil && !slices.Contains(dirs, dir) {
				dirs = append(dirs, dir)
			}
		}
	}
	return dirs, err
}

// Remove gives every drop-in attachment to the stock plugins, and deletes the links in
// dir and wherever attachments were made through. It returns those links, and the
// running containers' IDs. Calls through the links wait meanwhile.
//
// Each container gets the rules that stock would have written before ours go, so no
// packet is lost, and stock's CHECK and DEL find what they expect.
func Remove(ctx context.Context, h *reconcile.Host, dir string) (links, handed []string, err error) {
	unlock, err := lockGate(ctx, h, unix.LOCK_EX)
	if err != nil {
		return nil, nil, err
	}
	defer unlock()
	contents, err := h.Contents()
	dirs, dirsErr := UsedPath(h.Store)
	if err := errors.Join(err, dirsErr, checkNomadAdmits(ctx, contents)); err != nil {
		return nil, nil, err
	}
	if handed, err = handOver(ctx, h, contents); err == nil {
		for _, dir := range append(dirs, dir) {
			removed, unlinkErr := unlink(dir)
			links, err = append(links, removed...), errors.Join(err, unlinkErr)
		}
	}
	if err != nil {
		err = errors.Join(err, errors.New("the hand-over is not complete; run `drop-in remove` again"))
	}
	return links, handed, err
}

func handOver(ctx context.Context, h *reconcile.Host, contents reconcile.Contents) (handed []string, err error) {
	// Newest first, since under stock the first rule for a port keeps it.
	for _, rec := range slices.Concat(contents.In(model.Attached, model.Dead), contents.Pending) {
		if rec.Note == nil {
			continue
		}
		running, err := prepareHandOver(ctx, h, rec.Key())
		if err != nil {
			// A stock plugin's rollback may have taken rules that are ours as well.
			ctx, cancel := h.Cleanup(ctx)
			defer cancel()
			_, mendErr := h.Update(ctx)
			return nil, errors.Join(fmt.Errorf("%s: %w", rec, err), mendErr)
		}
		if running {
			handed = append(handed, rec.ContainerID)
		}
	}
	_, err = h.Update(ctx, reconcile.Disown{Selects: func(n model.Network) bool { return n.Note != nil }})
	return handed, err
}

// prepareHandOver writes a running container's stock rules, or removes any other.
func prepareHandOver(ctx context.Context, h *reconcile.Host, key model.Key) (running bool, err error) {
	unlock, err := h.Lock(ctx, key)
	if err != nil {
		return false, err
	}
	defer unlock()
	rec, unfinished, err := detach.Load(h, key)
	if rec == nil {
		return false, err
	}
	if unfinished || liveness.Of(rec) == liveness.Gone {
		return false, detach.Teardown(ctx, h, rec, "")
	}
	res, err := result.Decode(rec.Result)
	if err == nil { // if the hand-over stops short, our own DEL must remove them
		err = h.Annotate(ctx, key, func(rec *model.Attachment) { rec.StockRules = true })
	}
	if err != nil {
		return false, err
	}
	for _, entry := range entriesIn(rec.Note).without(config.TypeBridge) {
		if entry.Type() == config.TypePortmap && rec.Ports.Opaque {
			continue // it was stock's all along
		}
		entry = maps.Clone(entry)
		config.Set(entry, "name", rec.Network.Name)
		config.Set(entry, "runtimeConfig", config.Object{"portMappings": config.Marshal(plan.WithNumericUDP(rec.Ports.Mappings))})
		step := chain.Step{Type: entry.Type(), IfName: rec.IfName, Config: config.Marshal(entry)}
		if _, err := h.Plugins.Runner(rec, rec.Sandbox.Path).Add(ctx, []chain.Step{step}, res); err != nil {
			return false, err
		}
	}
	masqueraded := slices.DeleteFunc(slices.Clone(rec.Interfaces[0].Addrs), func(addr netip.Prefix) bool {
		return !slices.ContainsFunc(rec.Network.Subnets, func(s model.Subnet) bool { return s.Masquerade && s.Prefix.Contains(addr.Addr()) })
	})
	return true, iptables.AddStockMasquerade(ctx, rec.Owner(), masqueraded)
}

// checkNomadAdmits fails if only our rules let traffic in to Nomad's bridge. That is so
// from a firewall flush until Nomad next writes its own rule, in a chain that is not
// ours to change.
func checkNomadAdmits(ctx context.Context, contents reconcile.Contents) (err error) {
	var subnets []model.Subnet
	for _, rec := range contents.In(model.Attached) {
		nomads := slices.ContainsFunc(rec.Network.Chains, func(c model.SharedChains) bool { return c.AdminChain == config.NomadAdminChain })
		for _, subnet := range rec.Network.Subnets {
			if nomads && rec.Note != nil && !slices.ContainsFunc(subnets, subnet.Same) {
				subnets = append(subnets, subnet)
			}
		}
	}
	for _, subnet := range subnets {
		family := model.FamilyOf(subnet.Prefix.Addr())
		have, _, listErr := iptables.List(ctx, family)
		admin, exists := have[iptables.Chain{Table: "filter", Name: config.NomadAdminChain}]
		accepts := slices.ContainsFunc(admin.Rules, func(spec string) bool {
			args := iptables.Split(spec)
			return args.Value("-o") == subnet.Link && args.Value("-j") == "ACCEPT"
		})
		if err = errors.Join(err, listErr); exists && !accepts && mayDrop(have) {
			err = errors.Join(err, fmt.Errorf("without our rules nothing would let traffic in to bridge %s, because Nomad's own rule is gone; "+
				"first run `%s -A %s -o %s -d %s -j ACCEPT`", subnet.Link, iptables.Program(family), config.NomadAdminChain, subnet.Link, subnet.Prefix))
		}
	}
	return err
}

// mayDrop reports whether the filter table may stop a forwarded packet.
func mayDrop(have iptables.Listing) bool {
	forward := have[iptables.Chain{Table: "filter", Name: "FORWARD"}]
	return forward.Policy == "DROP" || slices.ContainsFunc(forward.Rules, func(spec string) bool {
		return !slices.Contains([]string{"ACCEPT", "CNI-FORWARD", "NOMAD-CNI-FORWARD"}, iptables.Split(spec).Value("-j"))
	})
}
