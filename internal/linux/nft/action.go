package nft

import (
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

func verdict(kind expr.VerdictKind, chain string) Exprs {
	return Exprs{&expr.Verdict{Kind: kind, Chain: chain}}
}

// Accept ends the base chain. Other chains on the hook may still drop the packet.
func Accept() Exprs { return verdict(expr.VerdictAccept, "") }

// Drop discards the packet, whatever other chains would say.
func Drop() Exprs { return verdict(expr.VerdictDrop, "") }

// Return goes back to the rule after the last Jump.
func Return() Exprs { return verdict(expr.VerdictReturn, "") }

// Jump goes to a chain, and comes back unless that decides.
func Jump(chain string) Exprs { return verdict(expr.VerdictJump, chain) }

// GoTo goes to a chain, and does not come back.
func GoTo(chain string) Exprs { return verdict(expr.VerdictGoto, chain) }

// JumpBy is Jump to the chain that a map of verdicts has for the fields. The rule ends if the map has none.
func JumpBy(name string, key ...Field) Exprs {
	return append(Concatenate(key...), &expr.Lookup{SourceRegister: 1, DestRegister: unix.NFT_REG_VERDICT, IsDestRegSet: true, SetName: name})
}

// Count counts the packets that get this far in a rule.
func Count() Exprs { return Exprs{&expr.Counter{}} }

// SetMeta stores a value in something that the kernel knows about the packet.
func SetMeta(key expr.MetaKey, value Field) Exprs {
	return append(value.Load(1), &expr.Meta{Key: key, Register: 1, SourceRegister: true})
}

// SetMark gives some bits of the packet's mark the values that they have in value.
func SetMark(bits, value uint32) Exprs {
	return SetMeta(expr.MetaKeyMARK, Mark().bitwise(Native(^bits), Native(value)))
}
