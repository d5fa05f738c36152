package balancer

import (
	"math/bits"
	"strconv"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/services/catalog"
	"nomad-bridge-cni/internal/linux/nft"
)

// Every chain that a service can need exists from the start, so that no change of a service changes a rule. Small
// numbers of instances each have their own. A larger one shares that of the next power of two, which draws again if
// it has drawn an empty slot. More than half of its slots are filled, so after these draws an instance's share is
// within 1% of an even one.
const (
	mostWithOwnChain = 8
	draws            = 8
)

// slotsFor returns how many slots the chain for a number of instances draws from.
func slotsFor(instances int) int {
	if instances <= mostWithOwnChain {
		return instances
	}
	return min(1<<bits.Len(uint(instances-1)), catalog.MostOfOneService)
}

func (m maps) pickChain(slots int) string { return m.name("pick_" + strconv.Itoa(slots)) }

// slot is where a packet carries the number that was drawn for it. The number cannot be a part of a map's key by
// itself: nft could not load a saved ruleset with such a key, and the host would boot without its firewall. Other
// programs own the marks, but a packet's priority is only a hint for queues. It is cleared before the packet meets one.
func slot() nft.Field { return nft.Meta(nftables.TypeClassID, expr.MetaKeyPRIORITY) }

func setSlot(value nft.Field) nft.Exprs { return nft.SetMeta(expr.MetaKeyPRIORITY, value) }

func clearSlot() nft.Exprs { return setSlot(nft.Constant(slot().Kind, nft.Native(0))) }

// pick translates a connection to the instance in a random one of the first slots, if that is filled.
func (m maps) pick(slots int) nft.Exprs {
	return append(setSlot(nft.Random(uint32(slots))), nft.Jump(m.name(chainTranslate))...)
}

// balance adds the maps, and the chains that translate by them.
func (b *builder) balance(m maps) {
	addr := m.AddrType()
	b.Set(m.name(mapServices), addr).Value = nftables.TypeVerdict
	b.Set(m.name(mapInstances), addr, slot().Kind).Value = nft.Concat(addr, nftables.TypeInetService)

	translate := b.Chain(m.name(chainTranslate))
	for _, protocol := range []byte{unix.IPPROTO_TCP, unix.IPPROTO_UDP} {
		translate(m.Packet(), nft.Protocol().Is(protocol), m.RedirectBy(m.name(mapInstances), true, m.Dst(), slot()))
	}

	for slots := 1; slots <= mostWithOwnChain; slots++ {
		b.Chain(m.pickChain(slots))(m.pick(slots))
	}
	for slots := 2 * mostWithOwnChain; slots <= catalog.MostOfOneService; slots *= 2 {
		rule := b.Chain(m.pickChain(slots))
		for range draws {
			rule(m.pick(slots))
		}
		rule(m.pick(slots / 2))
	}

	rule := b.Chain(m.name(chainBalance))
	rule(m.Packet(), nft.JumpBy(m.name(mapServices), m.Dst()))
	// The service may have lost an instance between the packet's two lookups.
	rule(m.pick(1))
}
