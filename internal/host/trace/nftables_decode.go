package trace

import (
	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nft"
)

// originalPort is `ct original proto-dst`, the destination port before any translation.
// The library cannot decode an expression that has a direction.
type originalPort struct{ expr.Ct }

func isOriginalPort(name string, data nft.Attrs) bool {
	const original = 0 // IP_CT_DIR_ORIGINAL
	return name == "ct" &&
		data.Get(unix.NFTA_CT_KEY).Number() == unix.NFT_CT_PROTO_DST &&
		data.Get(unix.NFTA_CT_DIRECTION).Number() == original
}

// decodeRule returns a rule for evaluate. The library's own reader gives up on a whole
// chain for one expression that it cannot decode, such as `ct original daddr`.
func decodeRule(family nftables.TableFamily, rule nft.KernelRule) *nftables.Rule {
	decoded := &nftables.Rule{Handle: rule.Handle}
	for _, item := range rule.Exprs.All() {
		name := item.Get(unix.NFTA_EXPR_NAME).Text()
		data := item.Get(unix.NFTA_EXPR_DATA)
		if name == "immediate" && data.Get(unix.NFTA_IMMEDIATE_DREG).Number() == unix.NFT_REG_VERDICT {
			name = "verdict"
		}
		if isOriginalPort(name, data) {
			register := uint32(data.Get(unix.NFTA_CT_DREG).Number())
			decoded.Exprs = append(decoded.Exprs, &originalPort{expr.Ct{Register: register}})
			continue
		}
		e := map[string]expr.Any{
			"bitwise": &expr.Bitwise{}, "cmp": &expr.Cmp{}, "counter": &expr.Counter{}, "ct": &expr.Ct{}, "fib": &expr.Fib{},
			"immediate": &expr.Immediate{}, "log": &expr.Log{}, "lookup": &expr.Lookup{}, "masq": &expr.Masq{}, "meta": &expr.Meta{},
			"nat": &expr.NAT{}, "objref": &expr.Objref{}, "payload": &expr.Payload{}, "queue": &expr.Queue{}, "range": &expr.Range{},
			"reject": &expr.Reject{}, "verdict": &expr.Verdict{},
		}[name]
		if e == nil || expr.Unmarshal(byte(family), data, e) != nil {
			e = nil // To evaluate, nil is an expression that may or may not match.
		}
		decoded.Exprs = append(decoded.Exprs, e)
	}
	return decoded
}
