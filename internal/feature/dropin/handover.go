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
	"nomad-bridge-cni/internal/host/docker"
	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/plan"
	"nomad-bridge-cni/pkg/chain"
	"nomad-bridge-cni/pkg/result"
)

// usedDirs returns the plugin directories through which the drop-in's attachments were made, in the
// runtime's order.
func usedDirs(store ledger.Store) (dirs []string, err error) {
	records, _, err := store.All(ledger.Ready)
	for _, rec := range records {
		if madeByDropIn(rec) {
			dirs = model.Union(dirs, rec.Path...)
		}
	}
	return dirs, err
}

// uninstall gives every attachment of the drop-in to the stock plugins. Then it deletes the links in
// dir, and in every directory that attachments were made through. It returns those links, and the
// IDs of the running containers. Calls through the links wait meanwhile.
func uninstall(ctx context.Context, h *reconcile.Host, dir string) (links, handed []string, err error) {
	unlock, err := lockGate(ctx, h, unix.LOCK_EX)
	if err != nil {
		return nil, nil, err
	}
	defer unlock()
	contents, contentsErr := h.Contents()
	dirs, dirsErr := usedDirs(h.Store)
	admitsErr := checkNomadAdmits(ctx, contents)
	if err := errors.Join(contentsErr, dirsErr, admitsErr); err != nil {
		return nil, nil, err
	}

	handed, err = handOver(ctx, h, contents)
	if err == nil {
		links, err = deleteLinks(append(dirs, dir))
	}
	if err != nil {
		err = errors.Join(err, errors.New("the hand-over is not complete; run `drop-in remove` again"))
	}
	return links, handed, err
}

// handOver gives each running container the rules that the stock plugins would have written, and
// then removes ours. So no packet is lost, and stock's CHECK and DEL find what they expect.
func handOver(ctx context.Context, h *reconcile.Host, contents reconcile.Contents) (handed []string, err error) {
	judge := liveness.NewJudge(h.Docker, h.DockerIsGuessed)
	// The dead come first, so that one that must be kept ends the hand-over before any stock rule is
	// written. The others are newest first, since under the stock plugins the first rule for a port keeps it.
	for _, rec := range slices.Concat(contents.In(model.Dead), contents.In(model.Attached), contents.Pending) {
		if !madeByDropIn(rec) {
			continue
		}
		running, err := prepareHandOver(ctx, h, judge, rec.Key())
		if err != nil {
			return nil, errors.Join(fmt.Errorf("%s: %w", rec, err), restoreOwnRules(ctx, h))
		}
		if running {
			handed = append(handed, rec.ContainerID)
		}
	}
	_, err = h.Update(ctx, reconcile.Disown{Selects: servedByDropIn})
	return handed, err
}

// restoreOwnRules follows a failure. A stock plugin's rollback may have removed rules that are ours as well.
func restoreOwnRules(ctx context.Context, h *reconcile.Host) error {
	ctx, cancel := h.Cleanup(ctx)
	defer cancel()
	_, err := h.Update(ctx)
	return err
}

// prepareHandOver writes the stock rules of a running container, and removes any other attachment.
func prepareHandOver(ctx context.Context, h *reconcile.Host, judge *liveness.Judge, key model.Key) (running bool, err error) {
	unlock, err := h.Lock(ctx, key)
	if err != nil {
		return false, err
	}
	defer unlock()
	rec, unfinished, err := detach.ReapAndLoad(h, key)
	switch {
	case rec == nil:
		return false, err
	case unfinished:
		return false, detach.Teardown(ctx, h, rec, "")
	case liveness.Of(rec) == liveness.Gone:
		return false, removeDead(ctx, h, judge, rec)
	}
	return true, writeStockRules(ctx, h, rec)
}

// removeDead tears down an attachment whose links are gone. As for `gc` and `reset`, that takes a
// proof. Without one the hand-over cannot go on: the container still needs its address, and the
// stock plugins could not attach it again.
func removeDead(ctx context.Context, h *reconcile.Host, judge *liveness.Judge, rec *model.Attachment) error {
	proof, err := judge.ProveGone(ctx, rec)
	switch {
	case errors.Is(err, liveness.ErrMayReturn):
		container := docker.PauseContainer(rec.ContainerID)
		advice := fmt.Errorf("%w; with dockerd running, run `repair` or remove its container %s", err, container)
		return errors.Join(advice, judge.Err())
	case err != nil:
		return fmt.Errorf("its link is gone, but %w; stop the container", err)
	}
	return detach.Teardown(ctx, h, proof.Record(), "")
}

// writeStockRules runs the stock firewall and portmap plugins for a container, and adds the
// masquerade rules of stock bridge. It needs the attachment's lock.
func writeStockRules(ctx context.Context, h *reconcile.Host, rec *model.Attachment) error {
	res, err := result.Decode(rec.Result)
	if err != nil {
		return err
	}
	// If the hand-over stops short, our own DEL must remove these rules.
	err = h.Annotate(ctx, rec.Key(), func(stored *model.Attachment) { stored.StockRules = true })
	if err != nil {
		return err
	}
	for _, entry := range entriesIn(rec.Note).without(config.TypeBridge) {
		if entry.Type() == config.TypePortmap && rec.Ports.Opaque {
			continue // The stock plugin wrote these rules in the first place.
		}
		calls := []chain.Step{stockCall(rec, entry)}
		if _, err := h.Plugins.Runner(rec, rec.Sandbox.Path).Add(ctx, calls, res); err != nil {
			return err
		}
	}
	return iptables.AddStockMasquerade(ctx, rec.Owner(), masqueradedAddrs(rec))
}

// stockCall returns the call that the runtime would have made to the stock plugin of an entry.
func stockCall(rec *model.Attachment, entry config.Object) chain.Step {
	input := maps.Clone(entry)
	mappings := plan.WithNumericUDP(rec.Ports.Mappings)
	config.Set(input, "name", rec.Network.Name)
	config.Set(input, "runtimeConfig", config.Object{"portMappings": config.Marshal(mappings)})
	return chain.Step{Type: entry.Type(), IfName: rec.IfName, Config: config.Marshal(input)}
}

// masqueradedAddrs returns those of a container's addresses that lie in a masqueraded subnet.
func masqueradedAddrs(rec *model.Attachment) (addrs []netip.Prefix) {
	for _, addr := range rec.Interfaces[0].Addrs {
		masquerades := func(subnet model.Subnet) bool { return subnet.Masquerade && subnet.Prefix.Contains(addr.Addr()) }
		if slices.ContainsFunc(rec.Network.Subnets, masquerades) {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}
