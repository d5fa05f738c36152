package policy

import (
	"cmp"
	"slices"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/model/desired"
)

// View is one domain's running containers, under its policy or under a draft.
type View struct {
	*spec.Evaluator
	inForce  *spec.Policy
	snapshot desired.Snapshot
}

// Open returns the domain of a network, or the host's only one if network is empty. draft
// names a file to put in the place of its policy, or is empty. A draft can also be tried
// on networks that are under no policy yet.
func Open(h *reconcile.Host, network, draft string) (View, error) {
	contents, err := h.WholeContents()
	if err != nil {
		return View{}, err
	}
	s := contents.Snapshot
	domain, stored, err := storedDomain(s, network)
	if err != nil {
		return View{}, err
	}

	v := View{snapshot: contents.Snapshot, inForce: &spec.Policy{}}
	switch {
	case stored:
		v.inForce, err = spec.Parse(domain.Text)
		if err != nil {
			return View{}, err
		}
	case draft == "":
		return View{}, inputf("no policy is in force; set \"policyFile\" and run `policy apply`, or try a file with --file")
	default:
		domain = trialDomain(s, network)
	}
	if draft != "" {
		domain.File = draft
		domain.Text, _, err = ReadFile(draft)
		if err != nil {
			return View{}, InputError{err}
		}
	}
	v.Evaluator, err = EvaluatorOf(DomainsIf(s, domain)[0])
	return v, err
}

// storedDomain returns the domain of a network, or the only one if network is empty.
func storedDomain(s desired.Snapshot, network string) (domain Stored, found bool, err error) {
	if network != "" && s.Network(network) == nil {
		return domain, false, inputf("--network: no container has been on a network %q; `list` shows those in use", network)
	}
	domains := slices.DeleteFunc(slices.Clone(PartOf(s).Domains), func(d Stored) bool {
		lacksNetwork := network != "" && d.Network(network) == nil
		return len(d.Networks) == 0 || lacksNetwork
	})
	switch len(domains) {
	case 0:
		return domain, false, nil
	case 1:
		return domains[0], true, nil
	}
	return domain, false, inputf("this host has %d policy files in force; choose one with --network", len(domains))
}

// trialDomain returns a domain without a file, of one network or, if that is empty, of all.
func trialDomain(s desired.Snapshot, network string) Stored {
	var domain Stored
	for _, n := range s.Networks {
		if n.Name == cmp.Or(network, n.Name) {
			domain.Networks = append(domain.Networks, Network{Name: n.Name})
		}
	}
	return domain
}
