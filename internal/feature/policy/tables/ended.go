package tables

import (
	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nft"
)

// EndedMark is the connection mark of a connection that a policy has ended. If its entry were deleted
// instead, the server's next packet would start a new one, in which the client's packets pass as replies.
const EndedMark uint32 = 0x6e626370

const chainEnded = "ended"

func isEnded() nft.Exprs { return nft.Tracked(expr.CtKeyMARK).Is(nft.Native(EndedMark)...) }

// ended adds the chain that stops the packets of such a connection, in both directions.
func (b *builder) ended() {
	if b.Audit {
		return
	}
	rule := b.Chain(chainEnded)
	rule(nft.Protocol().Is(unix.IPPROTO_TCP), nft.Exprs{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}})
	rule(nft.Drop())

	if b.spansNodes() {
		b.endedFromHost()
	}
}

// stopEnded comes before a base chain accepts established connections.
func (b *builder) stopEnded(rule nft.AddRule) {
	if !b.Audit {
		rule(isEnded(), nft.GoTo(chainEnded))
	}
}

// endedFromHost stops the host's own connections to other nodes' containers. At a mapped port only
// this node can be sure that the client is its host, and not one of its containers.
func (b *builder) endedFromHost() {
	const flagsOffset, resetFlag = 13, 0x04
	flags := nft.Payload(nftables.TypeTCPFlag, expr.PayloadBaseTransportHeader, flagsOffset)
	const name = "ended_from_host"
	b.Hooked("output", nftables.ChainHookOutput, beforeFilters)(isEnded(), nft.FromClient(), nft.GoTo(name))

	rule := b.Chain(name)
	rule(nft.Protocol().Is(unix.IPPROTO_TCP), flags.HasAny([]byte{resetFlag}), nft.Accept()) // Our own resets pass here too.
	rule(nft.GoTo(chainEnded))
}
