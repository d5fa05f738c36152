package tables

import (
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
)

// denied is the verdict for a packet that the policy forbids.
func denied(d spec.Direction) nft.Exprs { return nft.GoTo(chainDeny + d.String()) }

// deny counts and notes a packet, unless it is one that no policy can forbid. It then drops the packet, or
// in audit mode logs it.
func (b *builder) deny(d spec.Direction, mode string) {
	rule := b.Chain(b.prefix + chainDeny + d.String())
	rule(nft.Jump(chainDiscovery))
	for _, f := range b.served() {
		own, peer := ends(f, d)
		rule(f.Packet(), nft.In(f.Set(setSelf), f.Src(), f.Dst()), nft.Accept())
		rule(f.Packet(), nft.In(f.Set(setDenied+d.String()), own)) // The lookup itself counts the packet.
		if b.spansNodes() {
			// If a container of another node refuses it, it counts for this node's end.
			rule(f.Packet(), nft.NotIn(f.Set(setContainers), own), nft.In(f.Set(setDenied+d.Opposite().String()), peer))
		}
		var portless nft.Exprs
		for _, p := range spec.PortProtocols() {
			rule(f.Packet(), nft.Protocol().Is(byte(p)), deniedFlows.note(f))
			portless = append(portless, nft.Protocol().IsNot(byte(p))...)
		}
		rule(f.Packet(), portless, deniedPortless.note(f))
	}
	if mode == spec.Audit {
		rule(logSome("nomad-bridge-cni audit " + d.String() + ": "))
		rule(nft.Accept())
	} else {
		rule(nft.Drop())
	}
}

// logSome writes at most ten packets a second to the kernel's log, after a first burst.
func logSome(prefix string) nft.Exprs {
	return nft.Exprs{
		&expr.Limit{Type: expr.LimitTypePkts, Rate: 10, Unit: expr.LimitTimeSecond, Burst: 50},
		&expr.Log{Key: 1<<unix.NFTA_LOG_PREFIX | 1<<unix.NFTA_LOG_LEVEL, Level: expr.LogLevelInfo, Data: []byte(prefix)},
	}
}
