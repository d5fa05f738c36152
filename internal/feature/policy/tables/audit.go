package tables

import (
	"github.com/google/nftables"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
)

// auditPrefix starts the names of the chains for the rules whose own mode is "audit".
const auditPrefix = "audit_"

// auditedRules adds those chains. They are base chains of their own, after those that judge. So they
// see only what the enforced rules have let pass, and nothing that they accept can open a path.
func (b *builder) auditedRules() {
	if len(b.Audited) == 0 {
		return
	}
	enforced := b.limited
	b.withRuleset(b.audited, func() {
		for _, d := range spec.Directions() {
			b.deny(d, spec.Audit)
		}
		b.audit("to_host", nftables.ChainHookInput, enforced, toOwnHost)
		b.audit("from_job", nftables.ChainHookForward, enforced, toForwarded)
		b.audit("to_job", nftables.ChainHookForward, enforced, fromBeforeIsolation, fromAfterIsolation)
	})
}

// withRuleset has the rules that add adds made from another ruleset.
func (b *builder) withRuleset(r ruleset, add func()) {
	shared := b.layout
	other := *shared
	other.ruleset = r
	b.layout = &other
	add()
	b.layout = shared
}

// audit adds a base chain that notes the packets which the audited rules do not list, at checkpoints of
// one direction. Rules add up, so it skips a container that an enforced rule limits: that has listed the packet.
func (b *builder) audit(name string, hook *nftables.ChainHook, enforced [2]*group, checkpoints ...checkpoint) {
	const afterJudges = beforeFilters + 2
	d := checkpoints[0].direction
	rule := b.Hooked(b.prefix+name, hook, afterJudges)
	rule(nft.Established(), nft.Accept())
	for _, f := range b.served() {
		own, _ := ends(f, d)
		chain := f.Set(b.prefix + name)
		rule(f.Packet(), nft.In(f.Set(b.limited[d].set), own), nft.NotIn(f.Set(enforced[d].set), own), nft.GoTo(chain))

		limited := b.Chain(chain)
		// Another node's container that comes to this host is left to that node.
		limited(f.Packet(), nft.NotIn(f.Set(setContainers), f.Src()), nft.NotIn(f.Set(setContainers), f.Dst()), nft.Accept())
		for _, at := range checkpoints {
			b.grants(limited, f, at)
		}
		limited(nft.GoTo(b.prefix + chainDeny + d.String()))
	}
}
