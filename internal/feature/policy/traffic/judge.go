package traffic

import (
	"slices"

	"go4.org/netipx"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/model"
)

// Broken returns the flows that an old policy allows and the next denies. It does not look at their modes.
func Broken(flows []Flow, old, next *spec.Policy) (broken []Flow) {
	before, after := newJudge(old), newJudge(next)
	for _, f := range flows {
		if !after.allows(f) && before.allows(f) {
			broken = append(broken, f)
		}
	}
	return broken
}

// judge is a policy that remembers which of its rules select each job.
type judge struct {
	policy  *spec.Policy
	parties map[model.Job]spec.Party
}

func newJudge(p *spec.Policy) judge { return judge{p, map[model.Job]spec.Party{}} }

func (j judge) party(e End) spec.Party {
	if e.Kind != Job {
		return spec.Party{Endpoint: e.endpoint(), Names: e.Domains()}
	}
	if _, known := j.parties[e.Job]; !known {
		j.parties[e.Job] = j.policy.Party(e.endpoint())
	}
	return j.parties[e.Job]
}

func (j judge) allows(f Flow) bool {
	if f.To.Kind == Resolver {
		return true
	}
	client, server := j.party(f.From), j.party(f.To)
	// An address that is allowed is of no use to a client that cannot look it up.
	refused := func(name string) bool { return !client.MayLookUp(name) }
	if slices.ContainsFunc(server.Names, refused) || !spec.Judge(client, server, f.Port).Allowed() {
		return false
	}
	// Of the addresses in a wide prefix nothing more is known, so its two ends stand for them.
	client.Addr = netipx.PrefixLastIP(f.From.Prefix)
	server.Addr = netipx.PrefixLastIP(f.To.Prefix)
	return spec.Judge(client, server, f.Port).Allowed()
}
