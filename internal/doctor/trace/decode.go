package trace

import (
	nft "github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/firewall/nftables"
)

// decodeRule returns a rule for evaluate. The library's own reader gives up on a whole
// chain for one expression that it cannot decode, such as `ct original daddr`.
func decodeRule(family nft.TableFamily, rule nftables.KernelRule) *nft.Rule {
	decoded := &nft.Rule{Handle: rule.Handle}
	for _, item := range rule.Exprs.All() {
		name, data := item.Get(unix.NFTA_EXPR_NAME).Text(), item.Get(unix.NFTA_EXPR_DATA)
		if name == "immediate" && data.Get(unix.NFTA_IMMEDIATE_DREG).Number() == unix.NFT_REG_VERDICT {
			name = "verdict"
		}
		e := map[string]expr.Any{
			"bitwise": &expr.Bitwise{}, "cmp": &expr.Cmp{}, "counter": &expr.Counter{}, "ct": &expr.Ct{}, "fib": &expr.Fib{},
			"immediate": &expr.Immediate{}, "log": &expr.Log{}, "lookup": &expr.Lookup{}, "meta": &expr.Meta{}, "nat": &expr.NAT{},
			"objref": &expr.Objref{}, "payload": &expr.Payload{}, "queue": &expr.Queue{}, "range": &expr.Range{},
			"reject": &expr.Reject{}, "verdict": &expr.Verdict{},
		}[name]
		if e == nil || expr.Unmarshal(byte(family), data, e) != nil {
			e = nil // may or may not match
		}
		decoded.Exprs = append(decoded.Exprs, e)
	}
	return decoded
}
