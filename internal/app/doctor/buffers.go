package doctor

import (
	"context"
	"errors"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/host/firewall/nftables"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// checkNetlinkBuffers finds rules that do not fit the netlink buffers of an unprivileged
// container, such as LXC's. It does nothing for root on the machine, whose buffers have no cap.
//
// What fits depends on the kernel and on iptables' release, so nothing is estimated. The
// rules are written to an empty network namespace, all at once, as after a firewall reload.
func checkNetlinkBuffers(ctx context.Context, x *survey.Survey) {
	limit, err := nft.ReadBufferCap()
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

// capped begins the cause of each finding about the buffers.
const capped = "this host is an unprivileged container, whose netlink buffers are too small for "

// checkNFTablesFit tries the port mappings, and then each transaction of the features.
func checkNFTablesFit(ctx context.Context, x *survey.Survey, limit nft.BufferCap) {
	for _, t := range append(portTransactions(x), x.FeatureTransactions()...) {
		if overflows(ctx, x, t) {
			x.Report(survey.Finding{
				Severity: t.Severity,
				Code:     survey.NetlinkCapped,
				Cause:    capped + "its nftables rules",
				Details:  []string{t.Loss},
				Fix:      survey.OutsideContainer + survey.SetSysctls(limit.Raise...),
			})
		}
	}
}

// portTransactions returns none if no network uses the nftables backend.
func portTransactions(x *survey.Survey) []survey.Transaction {
	rules := x.Seen.Rules
	if !rules.Uses(model.NFTables, model.Families[:]...) {
		return nil
	}
	return []survey.Transaction{{
		Write: func(ctx context.Context, conn *nft.Conn) error {
			_, err := nftables.Backend{Conn: conn}.Apply(ctx, firewall.Target{Rules: rules})
			return err
		},
		Loss:     "the port mappings cannot be restored after a firewall reload",
		Severity: survey.ErrorIf(x.Drifted(model.Missing)),
	}}
}

// overflows reports whether a transaction is too large to be sent, in an empty namespace.
func overflows(ctx context.Context, x *survey.Survey, t survey.Transaction) bool {
	err := inScratchNamespace(func(fd int) error {
		conn := nft.InNamespace(fd)
		defer conn.Close()
		return t.Write(ctx, conn)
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
