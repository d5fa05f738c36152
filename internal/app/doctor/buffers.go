// Package buffers finds rules that do not fit the netlink buffers of an unprivileged
// container, such as LXC's.
//
// What fits depends on the kernel and on iptables' release, so nothing is estimated. The
// rules are written to an empty network namespace, all at once, as after a firewall reload.
package doctor

import (
	"context"
	"errors"
	"maps"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/host/firewall/nftables"
	"nomad-bridge-cni/internal/model"
)

// checkNetlinkBuffers tries the port mappings, the policies in force and the policies on disk. It does
// nothing for root on the machine, whose buffers have no cap.
func checkNetlinkBuffers(ctx context.Context, x *survey.Survey) {
	limit, err := nftables.ReadBufferCap()
	x.Failed("read the cap on netlink buffers", err)
	if !limit.Applies {
		return
	}
	for _, family := range model.Families {
		checkIPTablesFit(ctx, x, family, limit)
	}
	if len(limit.Raise) > 0 {
		checkNFTablesFit(ctx, x, limit)
	}
}

const capped = "this host is an unprivileged container, whose netlink buffers are too small for "

func checkNFTablesFit(ctx context.Context, x *survey.Survey, limit nftables.BufferCap) {
	report := func(broken bool, detail string) {
		x.Report(survey.Finding{Severity: survey.ErrorIf(broken), Code: survey.NetlinkCapped, Details: []string{detail},
			Cause: capped + "its nftables rules", Fix: survey.OutsideContainer + survey.SetSysctls(limit.Raise...)})
	}
	rules := x.Seen.Rules
	if portsOverflow(ctx, x, rules) {
		report(x.Drifted(model.Missing), "the port mappings cannot be restored after a firewall reload")
	}
	if policiesOverflow(ctx, x, rules.Policies) {
		report(x.Drifted(model.Missing), "the policy in force cannot be restored after a firewall reload or a reboot")
	}
	onDisk := policiesOnDisk(x)
	pending := !maps.Equal(textsOf(onDisk), textsOf(rules.Policies))
	if pending && policiesOverflow(ctx, x, onDisk) {
		report(true, "the policy on disk cannot be loaded")
	}
}

func portsOverflow(ctx context.Context, x *survey.Survey, rules model.Rules) bool {
	if !firewall.Uses(rules, model.NFTables, model.Families[:]...) {
		return false
	}
	return overflows(x, func(conn *nftables.Conn) error {
		_, err := conn.Apply(ctx, rules)
		return err
	})
}

// policiesOverflow tries the policies together, since they are written in one transaction.
func policiesOverflow(ctx context.Context, x *survey.Survey, policies []model.Domain) bool {
	if len(policies) == 0 {
		return false
	}
	return overflows(x, func(conn *nftables.Conn) error {
		syncer := tables.Syncer{Conn: conn}
		_, err := syncer.Apply(ctx, model.Rules{Policies: policies})
		return err
	})
}

// overflows reports whether write's transaction is too large to be sent, in an empty namespace.
func overflows(x *survey.Survey, write func(*nftables.Conn) error) bool {
	err := inScratchNamespace(func(fd int) error {
		conn := nftables.InNamespace(fd)
		defer conn.Close()
		return write(conn)
	})
	switch {
	case errors.Is(err, unix.EMSGSIZE):
		return true
	case errors.Is(err, unix.ENOBUFS):
		// Only the kernel's replies were lost. The reconciler then looks again, and finds its rules in place.
	default:
		x.Failed("try whether the nftables rules fit the netlink buffers", err)
	}
	return false
}
