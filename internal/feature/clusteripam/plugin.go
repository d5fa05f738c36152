package clusteripam

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"net/netip"
	"os"
	"slices"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"

	"nomad-bridge-cni/internal/feature/clusteripam/pool"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
)

// Plugin serves the CNI commands.
type Plugin struct {
	// Log receives what went wrong without failing the call.
	Log *slog.Logger
}

// Funcs returns the commands, for skel.
func (p Plugin) Funcs() skel.CNIFuncs {
	return skel.CNIFuncs{Add: serve(p.add), Del: serve(p.del), Check: serve(check), GC: serve(p.gc), Status: serve(status)}
}

// serve wraps a command: it parses the configuration first, and turns an error into the CNI's form.
func serve(command func(*Config, *skel.CmdArgs) error) func(*skel.CmdArgs) error {
	return func(call *skel.CmdArgs) error {
		c, err := ParseConfig(call.StdinData)
		if err == nil {
			err = command(c, call)
		}
		if err != nil {
			// skel would drop all context from an error that is not already flat.
			return types.NewError(uint(cnierr.CodeOf(err)), PluginName+": "+cnierr.TeardownMessage(err), "")
		}
		return nil
	}
}

func (p Plugin) tolerate(what string, err error) { tolerate(p.Log, what, err) }

func (p Plugin) add(c *Config, call *skel.CmdArgs) error {
	o, err := c.offer()
	if err != nil {
		return err
	}
	n, err := Open(c, p.Log)
	if err != nil {
		return err
	}
	if err := c.Journal.Create(); err != nil {
		return err
	}
	var addrs []netip.Addr
	err = n.within(o.timeout, briefAddTime, func(ctx context.Context) error {
		n.lan.reattaching = config.ParseReattach(os.Getenv) != nil
		n.lan.startLooking(ctx)
		return n.caughtUp(ctx, func() (err error) {
			addrs, err = p.acquire(ctx, n, call, o)
			return err
		})
	})
	if err != nil {
		return err
	}
	if slices.ContainsFunc(addrs, netip.Addr.Is6) {
		p.tolerate("neighbours may be slow to learn the IPv6 address", advertise(call))
	}
	result := &current.Result{CNIVersion: current.ImplementedSpecVersion, Routes: o.routes}
	for i, addr := range addrs {
		r, _ := o.sets[i].Find(addr)
		address := model.IPNet(netip.PrefixFrom(addr, r.Subnet.Bits()))
		result.IPs = append(result.IPs, &current.IPConfig{Address: *address, Gateway: r.Gateway.AsSlice()})
	}
	return types.PrintResult(result, o.version)
}

// acquire takes an ADD's addresses. If dead claims of this node are in the way, it tidies them
// and tries once more.
func (p Plugin) acquire(ctx context.Context, n *Network, call *skel.CmdArgs, o *offer) ([]netip.Addr, error) {
	held, err := n.Config.Journal.Lock(ctx, attachmentOf(call))
	if err != nil {
		return nil, err
	}
	defer held.Remove()
	req, err := n.request(ctx, call, o)
	if err != nil {
		return nil, err
	}
	// Earlier calls' leftovers go first, since they may hold the very address that is
	// wanted, but they must leave time for the ADD itself.
	tidy := func(work tidying) (freed bool) {
		ctx, cancel := thirdOf(ctx)
		defer cancel()
		settled, err := work(n, ctx)
		p.tolerate("cannot finish earlier calls", err)
		return len(settled) > 0
	}
	tidy(tidyOne(pathIsMissing))
	addrs, err := n.Acquire(ctx, req)
	var freed bool
	if errors.Is(err, pool.ErrExhausted) {
		freed = tidy((*Network).Tidy)
	} else if doubt, ok := errors.AsType[pool.DoubtError](err); ok {
		freed = tidy(tidyOne(func(claim *pool.Claim) bool { return claim.Holder.Claim == doubt.Holder.Claim }))
	}
	if freed {
		addrs, err = n.Acquire(ctx, req)
	}
	if err != nil && ctx.Err() == nil {
		_, settleErr := n.Settle(ctx)
		p.tolerate("the rollback is left to a later call", settleErr)
	}
	return addrs, err
}

// del fails only if the journal cannot be changed. The cluster's part can wait.
func (p Plugin) del(c *Config, call *skel.CmdArgs) error {
	if err := c.Journal.Create(); err != nil {
		p.tolerate("there is no journal, and so no lease", err)
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), defaultTimeout)
	defer cancel()
	held, err := c.Journal.Lock(ctx, attachmentOf(call))
	if err != nil {
		return err
	}
	defer held.Remove()
	if claim, _ := c.Journal.Live(attachmentOf(call)); claim != nil {
		p.tolerate("cannot take the addresses off the interface", unassign(call, claim.Addrs))
	}
	if err := c.Journal.Withdraw(attachmentOf(call)); err != nil {
		return err
	}
	// A DEL with nothing to give up does not wait for the servers.
	if withdrawn, err := c.Journal.Withdrawn(); len(withdrawn) == 0 {
		p.tolerate("cannot finish earlier calls", err)
		return nil
	}
	p.settle(c, (*Network).Settle)
	return nil
}

// settle tidies as far as the servers allow.
func (p Plugin) settle(c *Config, work tidying) {
	n, err := Open(c, p.Log)
	if err == nil {
		err = n.within(delTime, briefDelTime, func(ctx context.Context) error {
			return n.caughtUp(ctx, func() error {
				_, err := work(n, ctx)
				return err
			})
		})
	}
	p.tolerate("the release is left to a later call", err)
}

// check never asks the servers: a failed CHECK makes Nomad destroy the network of
// a running allocation.
func check(c *Config, call *skel.CmdArgs) error {
	claim, err := c.Journal.Live(attachmentOf(call))
	if err == nil && (claim == nil || len(claim.Addrs) == 0) {
		return cnierr.ContainerBroken.Errorf("container %s has no address for %s from this node; send ADD", call.ContainerID, call.IfName)
	}
	return err
}

// gc touches this node's claims only, since the runtime's list knows no others.
// Without a list it keeps every attachment.
func (p Plugin) gc(c *Config, call *skel.CmdArgs) error {
	var doc struct {
		Valid []types.GCAttachment `json:"cni.dev/valid-attachments"`
	}
	if err := json.Unmarshal(call.StdinData, &doc); err != nil {
		return cnierr.Decode.Errorf("cni.dev/valid-attachments: %w", err)
	}
	always := func(*pool.Claim) (bool, error) { return true, nil }
	claims, err := c.Journal.AllLive()
	for _, claim := range claims {
		attachment := types.GCAttachment{ContainerID: claim.Holder.ContainerID, IfName: claim.Holder.IfName}
		if doc.Valid != nil && !slices.Contains(doc.Valid, attachment) {
			err = errors.Join(err, withdrawIf(c, claim, always))
		}
	}
	if c.Journal.exists() {
		p.settle(c, (*Network).Tidy)
	}
	return err
}

// status ignores outages and full pools: under Nomad a failed STATUS blocks DEL too.
func status(c *Config, _ *skel.CmdArgs) error {
	_, err := c.offer()
	return err
}
