package reconcile

import (
	"context"
	"errors"
	"reflect"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/desired"
)

// PolicyChoice says which policy file a network is under.
type PolicyChoice struct {
	Network string
	// File is empty for none.
	File string
	// FromRuntime means that a CNI call says so, and not a conflist on disk. The runtime's
	// copy may be the older, so it overrules only what the runtime has said before.
	FromRuntime bool
}

// ReadPolicy returns the text of a policy file, and what it says.
func (h *Host) ReadPolicy(file string) (text string, p *spec.Policy, err error) {
	data, err := files.ReadRegular(file, spec.MaxSize)
	if err == nil {
		text = string(data)
		p, err = tables.Parse(file, text)
	}
	return text, p, err
}

// PolicyDomains returns the policy in force in each scope that has networks.
func (h *Host) PolicyDomains(scopes []model.Domain) (domains []*spec.Evaluator, err error) {
	for _, scope := range scopes {
		if len(scope.Subnets) == 0 {
			continue
		}
		d, err := h.PolicyDomain(scope)
		if err != nil {
			return nil, err
		}
		domains = append(domains, d)
	}
	return domains, nil
}

// PolicyDomain returns a scope under the policy of its text.
func (h *Host) PolicyDomain(scope model.Domain) (*spec.Evaluator, error) {
	p, err := tables.Parse(scope.File, scope.Text)
	host, hostErr := hostnet.Addrs()
	if err := errors.Join(err, hostErr); err != nil {
		return nil, err
	}
	return p.In(scope, host), nil
}

// choosePolicies returns the domains after the edit, each with its file's text if that is
// due to be read, and is valid. It reads under the host lock, so that an older text can
// never follow a newer one.
func (t *tx) choosePolicies(stored []model.StoredDomain) ([]model.StoredDomain, error) {
	s := desired.Snapshot{Domains: slices.Clone(stored)}
	for _, choice := range t.Policies {
		s.Domains = choice.apply(s)
	}
	for i := range s.Domains {
		d := &s.Domains[i]
		adding := t.Put != nil && t.Put.Phase == model.Adding && d.Network(t.Put.Network.Name) != nil
		chosen := slices.ContainsFunc(t.Policies, func(c PolicyChoice) bool { return c.File == d.File })
		if len(d.Networks) == 0 || (!t.Thorough && !adding && !chosen) {
			continue
		}
		data, err := files.ReadRegular(d.File, spec.MaxSize)
		if d.Text != "" && string(data) == d.Text {
			continue
		}
		if err == nil {
			_, err = tables.Parse(d.File, string(data))
		}
		switch {
		case err == nil:
			d.Text = string(data)
		case d.Text == "":
			return nil, cnierr.Config.Errorf("policyFile: %w; nothing is attached until `%s policy check` passes the file", err, config.PluginName)
		case !t.quiet:
			t.Tolerate("the last good policy stays in force", err)
		}
	}
	return s.Domains, nil
}

// apply returns the snapshot's domains with the choice made. A new one has no text.
func (c PolicyChoice) apply(s desired.Snapshot) []model.StoredDomain {
	entry := model.DomainNetwork{Name: c.Network}
	if d := s.DomainOf(c.Network); d != nil {
		entry = *d.Network(c.Network)
		if same := d.File == c.File; (same && (entry.FromRuntime || !c.FromRuntime)) || (!same && c.FromRuntime && !entry.FromRuntime) {
			return s.Domains
		}
		d.Networks = slices.DeleteFunc(slices.Clone(d.Networks), func(n model.DomainNetwork) bool { return n.Name == c.Network })
	}
	if entry.FromRuntime = c.FromRuntime; c.File == "" {
		return s.Domains
	}
	at, found := slices.BinarySearchFunc(s.Domains, c.File, func(d model.StoredDomain, file string) int { return strings.Compare(d.File, file) })
	if !found {
		s.Domains = slices.Insert(s.Domains, at, model.StoredDomain{File: c.File})
	}
	s.Domains[at].Networks = append(slices.Clone(s.Domains[at].Networks), entry)
	return s.Domains
}

// keepsPolicies reports whether the edit leaves the domains as they are.
func (t *tx) keepsPolicies(s desired.Snapshot) bool {
	if len(s.Domains)+len(t.Policies) == 0 {
		return true
	}
	domains, err := t.choosePolicies(s.Domains)
	t.quiet = true
	return err == nil && reflect.DeepEqual(domains, s.Domains)
}

// withPolicies returns after with the edit's domains, less the networks and the
// containers without a record that are gone.
func (t *tx) withPolicies(ctx context.Context, before, after desired.Snapshot) (_ desired.Snapshot, err error) {
	if after.Domains, err = t.choosePolicies(before.Domains); err != nil {
		return after, err
	}
	for i, d := range after.Domains {
		var kept []model.DomainNetwork
		for _, n := range d.Networks {
			if after.Network(n.Name) == nil {
				continue
			}
			// An edited network may bring other links under the policy.
			if before.DomainOf(n.Name) == nil || (t.editsNetwork(before) && t.Network.Name == n.Name) {
				found, err := t.unrecorded(ctx, before, after, d.File, n.Name)
				if n.Unrecorded = slices.Concat(n.Unrecorded, found); err != nil {
					return after, err
				}
			}
			n.Unrecorded = slices.DeleteFunc(slices.Clone(n.Unrecorded), func(m model.Member) bool {
				veth, err := rtnl.Host.LinkNamed(m.Veths[0].Veth)
				return (veth == nil && err == nil) || after.Records(m)
			})
			kept = append(kept, n)
		}
		after.Domains[i].Networks = kept
		after.Domains[i].Index, _ = tables.Index(d.File, d.Text) // syncing the tables reports any error
	}
	return after, nil
}

// unrecorded returns the containers that run without a record on a network that is coming
// under a policy. Where one has been in force, such a container has lost its record
// instead, and must not become an outsider that nothing limits.
func (t *tx) unrecorded(ctx context.Context, before, after desired.Snapshot, file, network string) ([]model.Member, error) {
	scope := after.ScopeOf(model.StoredDomain{Networks: []model.DomainNetwork{{Name: network}}})
	members, err := hostnet.ContainersIn(scope, func(nsid model.NSID) bool {
		return slices.ContainsFunc(after.Attachments, func(rec *model.Attachment) bool {
			return rec.Sandbox.NSID == nsid && rec.Network.Name == network
		})
	})
	stored := slices.ContainsFunc(before.Domains, func(d model.StoredDomain) bool { return d.File == file })
	if exists, existsErr := tables.Exists(ctx, &t.nft, file); existsErr != nil || (exists && !stored) {
		return nil, errors.Join(err, existsErr)
	}
	held, heldErr := tables.Veths(ctx, &t.nft, file)
	return slices.DeleteFunc(members, func(m model.Member) bool {
		return slices.Contains(held, m.Veths[0].Veth) ||
			slices.ContainsFunc(before.Domains, func(d model.StoredDomain) bool { return before.ScopeOf(d).Covers(m.Addrs[0]) })
	}), errors.Join(err, heldErr)
}

// checkPolicies holds the guards that concern policy.
func (t *tx) checkPolicies(before, after desired.Snapshot) error {
	for _, choice := range t.Policies {
		if err := after.CheckDomains(choice.Network); err != nil {
			return err
		}
	}
	rec := t.Put
	if rec == nil || rec.Phase != model.Adding {
		return nil
	}
	d, old := after.DomainOf(rec.Network.Name), before.Find(rec.Key())
	if d != nil && !rec.Job.Identified() && (old == nil || old.Phase != model.Attached) {
		if p, err := tables.Parse(d.File, d.Text); err != nil {
			return err
		} else if !p.AllowUnidentified {
			return cnierr.Config.Errorf("CNI_ARGS does not name the container's job by NOMAD_NAMESPACE and NOMAD_JOB_ID, so the policy %s cannot tell what it may do; "+
				`use Nomad 1.9.4 or later, or set "unidentified": "allow" in that file`, d.File)
		}
	}
	return after.CheckDomains(rec.Network.Name)
}

// storeDomains writes the domains that are new or have changed. One that a network joins
// comes before the one that it leaves.
func (t *tx) storeDomains(before, after desired.Snapshot) error {
	for _, left := range []bool{false, true} {
		for _, d := range after.Domains {
			at := slices.IndexFunc(before.Domains, func(old model.StoredDomain) bool { return old.File == d.File })
			if (at >= 0 && len(d.Networks) < len(before.Domains[at].Networks)) != left || (at >= 0 && reflect.DeepEqual(before.Domains[at], d)) {
				continue
			}
			if err := t.Store.PutDomain(d); err != nil {
				return err
			}
		}
	}
	return nil
}

// changedFiles returns the domains whose text after has anew.
func changedFiles(before, after []model.StoredDomain) (drift []model.Drift) {
	for _, d := range after {
		if slices.ContainsFunc(before, func(old model.StoredDomain) bool { return old.File == d.File && old.Text != d.Text }) {
			drift = append(drift, model.Drift{Kind: model.PolicyDrift, What: d.File + " has changed since it was last applied"})
		}
	}
	return drift
}

// PreviewPolicies returns the ledger as it is, and as an edit with these choices would
// leave it. It changes nothing.
func (h *Host) PreviewPolicies(ctx context.Context, choices []PolicyChoice) (before, after desired.Snapshot, err error) {
	defer h.nft.Close()
	contents, err := h.Contents()
	if err != nil {
		return before, after, err
	}
	t := &tx{Host: h, Edit: Edit{Policies: choices, Thorough: true}, quiet: true}
	if after, err = t.withPolicies(ctx, contents.Snapshot, contents.Snapshot); err == nil {
		err = t.checkPolicies(contents.Snapshot, after)
	}
	return contents.Snapshot, after, err
}

// PolicyChanged reports whether a policy file has a valid text that is not in force.
func (h *Host) PolicyChanged() bool {
	domains, _ := h.Store.Domains() // a transaction could not read them either
	return len(h.changedPolicies(domains)) > 0
}

func (h *Host) changedPolicies(stored []model.StoredDomain) []model.Drift {
	read, _ := (&tx{Host: h, Edit: Edit{Thorough: true}, quiet: true}).choosePolicies(stored) // only a new domain can fail
	return changedFiles(stored, read)
}
