// Package dropin lets this binary stand in for the stock plugins of Nomad's built-in
// conflist. The bridge step makes a whole attachment, and the firewall and portmap
// steps add to it.
package dropin

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	current "github.com/containernetworking/cni/pkg/types/100"

	"nomad-bridge-cni/internal/core/attach"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/result"
)

// Steps are the plugins that this binary can stand in for, in the order of Nomad's
// built-in conflist.
var Steps = []string{config.TypeLoopback, config.TypeBridge, config.TypeFirewall, config.TypePortmap}

// Step is one call to this binary under a stock plugin's name.
type Step struct {
	// Path is the link through which the runtime has called.
	Path     string
	Call     config.Call
	Input    config.Object
	Settings Settings
	// Deliver is for the result of an ADD.
	Deliver attach.Deliver
}

// Serve carries out the step.
func (s Step) Serve(ctx context.Context, h *reconcile.Host) error {
	if s.Input.Type() == config.TypeLoopback {
		return s.loopback()
	}
	leave, err := s.enter(ctx, h)
	if err != nil {
		return err
	}
	defer leave()
	if s.Settings.Builtin {
		h.UseHelper()
	}
	if s.Input.Type() == config.TypeBridge {
		return s.bridge(ctx, h)
	}
	return s.afterBridge(ctx, h)
}

func (s Step) key() model.Key { return model.KeyOf(s.Call.ContainerID, s.Call.IfName) }

// keys returns the settings that a step goes by. If the file is faulty they are those
// in force: with the defaults, a CHECK or DEL would open a closed network or change
// its backend.
func (s Step) keys(h *reconcile.Host) config.Object {
	if s.Settings.Err == nil {
		return s.Settings.Keys
	}
	contents, _ := h.Contents() // whatever can be read
	keys, inForce := config.Object{}, contents.InForce()
	if i := slices.IndexFunc(inForce, func(n model.Network) bool { return n.Name == s.Input.Name() }); i >= 0 {
		n := inForce[i]
		config.Set(keys, "backend", n.Backend)
		config.Set(keys, "ingress", n.Access.Ingress)
		config.Set(keys, "allowFrom", n.Access.AllowFrom)
		masquerade, except := map[string]bool{}, []netip.Prefix{}
		for _, subnet := range n.Subnets {
			masquerade[fmt.Sprint("ipv", model.FamilyOf(subnet.Prefix.Addr()))], except = subnet.Masquerade, append(except, subnet.NoMasquerade...)
		}
		// Beside that key, these two may be an error.
		if !s.Input.Has("ipMasqBackend") {
			config.Set(keys, "masquerade", masquerade)
			config.Set(keys, "noMasquerade", except)
		}
		for _, bridge := range n.Links.Bridges {
			if have, _ := rtnl.Host.LinkNamed(bridge.Name); have != nil {
				config.Set(keys, "mtuFrom", bridge.Name)
			}
		}
	}
	return keys
}

// loopback's DEL does nothing: lo goes with the namespace, and a failure here would
// hide the other steps' success.
func (s Step) loopback() error {
	if s.Call.Command != config.Add && s.Call.Command != config.Check {
		return nil
	}
	netns, err := sandbox.OfCall(s.Call.Netns)
	if err != nil {
		return err
	}
	defer netns.Close()
	if err := netns.LoopbackUp(); err != nil || s.Call.Command == config.Check {
		return err
	}
	if s.Input.Has("prevResult") {
		return s.deliverPrev()
	}
	addrs, err := netns.LoopbackAddrs()
	if err != nil {
		return err
	}
	res := &current.Result{
		CNIVersion: current.ImplementedSpecVersion,
		Interfaces: []*current.Interface{{Name: "lo", Mac: "00:00:00:00:00:00", Sandbox: s.Call.Netns}},
	}
	for _, addr := range addrs {
		res.IPs = append(res.IPs, &current.IPConfig{Interface: new(0), Address: *model.IPNet(addr)})
	}
	return s.Deliver(res)
}

// deliverPrev passes on the result of the step before.
func (s Step) deliverPrev() error {
	prev, _ := s.Input.Lookup("prevResult")
	res, err := result.Decode(prev)
	if err != nil {
		return err
	}
	return s.Deliver(res)
}

// bridge serves a network whose gateway is the host.
func (s Step) bridge(ctx context.Context, h *reconcile.Host) error {
	var list entries
	if stored := h.Store.Network(s.Input.Name()); stored != nil {
		list = entriesIn(stored.Note)
	}
	cfg, err := list.with(s.Input).assemble(h.Features.Schema(), s.keys(h), s.Input)
	if (err != nil || !cfg.Delegates[0].Link.Gateway) && !h.Store.Recorded(s.key()) {
		return attach.ErrNotOurs
	}
	switch command := s.Call.Command; {
	case command == config.Del:
		return attach.Del(ctx, h, cfg, err, s.Call)
	case command == config.Check:
		return attach.Check(ctx, h, cfg, err, s.Call)
	case err != nil:
		return err
	case command == config.GC:
		return attach.GC(ctx, h, cfg, s.Call)
	case command == config.Status:
		return attach.Status(ctx, h, cfg, s.Call)
	case s.Settings.Err != nil:
		return s.Settings.Err
	}
	runOnly(cfg, config.TypeBridge)
	cfg.PrevResult = nil // stock bridge starts afresh, and later steps count on that
	return blameSettings(h, attach.Add(ctx, h, cfg, s.Call, s.Deliver))
}

// blameSettings names the settings file in a fault that lies in one of its keys.
func blameSettings(h *reconcile.Host, err error) error {
	if fault, ok := errors.AsType[*config.Error](err); ok && slices.Contains(settingKeys(h.Features.Schema()), fault.Field) && fault.Field != "backend" {
		return cnierr.Config.Errorf("%s: %w", SettingsFile, err)
	}
	return err
}
