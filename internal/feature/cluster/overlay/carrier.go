package overlay

import (
	"context"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/linux/rtnl"
)

// A pinned tunnel keeps to the cluster's interface, since that may encrypt where another route to a
// peer would not. An interface that only holds the address, as lo does, leaves the choice to the routes.

// chainToTunnel names the chain that admits a tunnel's outer packets, and counts those that it drops.
const chainToTunnel = "to_tunnel"

// arrivingOnCarrier returns a match for each way on which a peer's outer packets may come.
func (b *builder) arrivingOnCarrier() (matches []nft.Exprs) {
	for _, name := range b.Carriers() {
		matches = append(matches, nft.InLink().Is(nft.LinkName(name)...))
	}
	if len(b.Uplinks) > 0 {
		// The routes may move to another uplink while no agent runs.
		wayBack := nft.Route(expr.Fib{FlagSADDR: true, FlagIIF: true, ResultOIF: true})
		matches = append(matches, wayBack.IsNot(nft.Native(0)...))
	}
	return matches
}

// leavingOnCarrier matches the links on which outer packets may leave.
func (b *builder) leavingOnCarrier() nft.Exprs {
	if len(b.Uplinks) > 0 {
		return nil
	}
	return nft.OutLink().Is(nft.LinkName(b.Interface)...)
}

// BoundLink returns the index of the link whose routes a pinned tunnel uses, or 0 if it uses any. So
// the tunnel keeps its own default route when a modem or a VPN adds a better one.
func BoundLink(m topology.Membership) (int, error) {
	if len(m.Uplinks) > 0 {
		return 0, nil
	}
	link, err := rtnl.Host.LinkNamed(m.Interface)
	if link == nil {
		return 0, err
	}
	return link.Index, nil
}

// Strays returns how many outer packets a network's table has dropped, because they came from no
// peer's address or on another link.
func Strays(ctx context.Context, network string) (packets uint64, err error) {
	var conn nft.Conn
	defer conn.Close()
	rules, err := conn.Rules(ctx, nft.Inet(tableName(network)), chainToTunnel)
	for _, rule := range rules {
		for _, e := range rule.Exprs.All() {
			if e.Get(unix.NFTA_EXPR_NAME).Text() == "counter" {
				packets += e.Get(unix.NFTA_EXPR_DATA).Get(unix.NFTA_COUNTER_PACKETS).Number()
			}
		}
	}
	return packets, err
}
