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
	// Only a reset from the next rule can come this way. It is for a socket of the host's.
	rule(nft.InLink().Is(nft.LinkName("lo")...), nft.Accept())
	rule(nft.Protocol().Is(unix.IPPROTO_TCP), nft.Exprs{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}})
	rule(nft.Drop())
	b.endedFromHost()
}

// stopEnded comes before a base chain accepts established connections.
func (b *builder) stopEnded(rule nft.AddRule) {
	if !b.Audit {
		rule(isEnded(), nft.GoTo(chainEnded))
	}
}

// endedFromHost stops what the host itself sends: as the server of one of its containers, or as the
// client of another node's.
func (b *builder) endedFromHost() {
	const flagsOffset, resetFlag = 13, 0x04
	flags := nft.Payload(nftables.TypeTCPFlag, expr.PayloadBaseTransportHeader, flagsOffset)
	const name = "ended_from_host"
	b.Hooked("output", nftables.ChainHookOutput, beforeFilters)(isEnded(), nft.GoTo(name))

	rule := b.Chain(name)
	rule(nft.Protocol().Is(unix.IPPROTO_TCP), flags.HasAny([]byte{resetFlag}), nft.Accept()) // Our own resets pass here too.
	rule(nft.GoTo(chainEnded))
}
