package tables

import (
	"testing"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
)

// reachesReject reports whether a chain, or any that it leads to, has a rule that rejects.
func reachesReject(chains map[string]nft.Chain, name string) bool {
	for _, rule := range chains[name].Rules {
		for _, e := range rule.Exprs {
			_, rejects := e.(*expr.Reject)
			verdict, isVerdict := e.(*expr.Verdict)
			if rejects || isVerdict && reachesReject(chains, verdict.Chain) {
				return true
			}
		}
	}
	return false
}

// Linux before 5.11 refuses a table in which any other hook can reach such a rule.
func TestOnlyInputForwardAndOutputReject(t *testing.T) {
	mayReject := map[nftables.ChainHook]bool{*nftables.ChainHookInput: true, *nftables.ChainHookForward: true, *nftables.ChainHookOutput: true}
	for _, realm := range []spec.Realm{onBridge(dbForAPI), onPTP(apiToRange), inCluster(onBridge(isolated))} {
		layout, err := of(realm)[0].Design.Build()
		if err != nil {
			t.Fatal(err)
		}
		chains := map[string]nft.Chain{}
		for _, chain := range layout.Chains {
			chains[chain.Name] = chain
		}
		for name, chain := range chains {
			if chain.Hook != nil && !mayReject[chain.Hook.At] && reachesReject(chains, name) {
				t.Errorf("the chain %s leads to a rule that rejects", name)
			}
		}
		for _, name := range []string{"input", "forward_out", "output"} {
			if !reachesReject(chains, name) {
				t.Errorf("the chain %s resets no connection", name)
			}
		}
	}
}
