package reconcile

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/cnierr"
	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/desired"
	"nomad-bridge-cni/internal/firewall/policytables"
	"nomad-bridge-cni/internal/flows"
	"nomad-bridge-cni/internal/hostnet"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/policy"
	"nomad-bridge-cni/internal/rtnl"
	"nomad-bridge-cni/internal/textfile"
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

func (h *Host) policyTables() *policytables.Syncer {
	h.policies.Conn = &h.nft
	return &h.policies
}

// ReadPolicy returns the text of a policy file, and what it says.
func (h *Host) ReadPolicy(file string) (text string, p *policy.Policy, err error) {
	data, err := textfile.ReadRegular(file, policy.MaxSize)
	if err == nil {
		text = string(data)
		p, err = h.policies.Parse(file, text)
	}
	return text, p, err
}

// PolicyDomains returns the policy in force in each scope that has networks.
func (h *Host) PolicyDomains(scopes []model.Scope) (domains []*policy.Domain, err error) {
	for _, scope := range scopes {
		if len(scope.Subnets) == 0 {
			continue
		}
		p, err := h.policies.Parse(scope.File, scope.Text)
		host, hostErr := hostnet.Addrs()
		if err := errors.Join(err, hostErr); err != nil {
			return nil, err
		}
		domains = append(domains, p.In(scope, host))
	}
	return domains, nil
}

// choosePolicies returns the domains after the edit, each with its file's text if that is
// due to be read, and is valid. It reads under the host lock, so that an older text can
// never follow a newer one.
func (t *tx) choosePolicies(stored []model.Domain) ([]model.Domain, error) {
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
		data, err := textfile.ReadRegular(d.File, policy.MaxSize)
		if d.Text != "" && string(data) == d.Text {
			continue
		}
		if err == nil {
			_, err = t.policies.Parse(d.File, string(data))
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
func (c PolicyChoice) apply(s desired.Snapshot) []model.Domain {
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
	at, found := slices.BinarySearchFunc(s.Domains, c.File, func(d model.Domain, file string) int { return strings.Compare(d.File, file) })
	if !found {
		s.Domains = slices.Insert(s.Domains, at, model.Domain{File: c.File})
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
func (t *tx) withPolicies(before, after desired.Snapshot) (_ desired.Snapshot, err error) {
	if after.Domains, err = t.choosePolicies(before.Domains); err != nil {
		return after, err
	}
	for i, d := range after.Domains {
		var kept []model.DomainNetwork
		for _, n := range d.Networks {
			if after.Network(n.Name) == nil {
				continue
			}
			if before.DomainOf(n.Name) == nil {
				if n.Unrecorded, err = t.unrecorded(before, after, d.File, n.Name); err != nil {
					return after, err
				}
			}
			n.Unrecorded = slices.DeleteFunc(slices.Clone(n.Unrecorded), func(m model.Member) bool {
				veth, err := rtnl.Host.LinkNamed(m.Plugs[0].Veth)
				return (veth == nil && err == nil) || after.Records(m)
			})
			kept = append(kept, n)
		}
		after.Domains[i].Networks = kept
	}
	return after, nil
}

// unrecorded returns the containers that run without a record on a network that is coming
// under a policy. Where one has been in force, such a container has lost its record
// instead, and must not become an outsider that nothing limits.
func (t *tx) unrecorded(before, after desired.Snapshot, file, network string) ([]model.Member, error) {
	scope := after.ScopeOf(model.Domain{Networks: []model.DomainNetwork{{Name: network}}})
	members, err := hostnet.ContainersIn(scope, func(nsid model.NSID) bool {
		return slices.ContainsFunc(after.Attachments, func(rec *model.Attachment) bool {
			return rec.Sandbox.NSID == nsid && rec.Network.Name == network
		})
	})
	stored := slices.ContainsFunc(before.Domains, func(d model.Domain) bool { return d.File == file })
	if !stored && t.nft.HasTable(policytables.TableName(file)) {
		return nil, err
	}
	return slices.DeleteFunc(members, func(m model.Member) bool {
		return slices.ContainsFunc(before.Domains, func(d model.Domain) bool { return before.ScopeOf(d).Covers(m.Addrs[0]) })
	}), err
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
		if p, err := t.policies.Parse(d.File, d.Text); err != nil {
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
			at := slices.IndexFunc(before.Domains, func(old model.Domain) bool { return old.File == d.File })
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
func changedFiles(before, after []model.Domain) (drift []model.Drift) {
	for _, d := range after {
		if slices.ContainsFunc(before, func(old model.Domain) bool { return old.File == d.File && old.Text != d.Text }) {
			drift = append(drift, model.Drift{Kind: model.Stale, What: "policy in force, since " + d.File + " has changed"})
		}
	}
	return drift
}

// finishPolicies follows a comparison that has left the tables in order. It ends the
// connections that they would not allow, and forgets the domains whose tables are gone.
//
// It runs under the host lock, or a container that starts meanwhile would lose its
// connections. If it is cut short, the next call finds no digest and does it again.
func (t *tx) finishPolicies(out *Outcome) (err error) {
	report := out.Policy
	if rec := t.Put; rec != nil && rec.Phase == model.Removing { // its teardown does that, without the lock
		report.Left = slices.DeleteFunc(slices.Clone(report.Left), rec.Has)
	}
	domains, err := t.PolicyDomains(out.State.Rules.Policies)
	if len(domains) > 0 && (report.Outdated || len(report.Left) > 0 || t.digest == nil) {
		err = flows.Forbidden(domains, report)
	}
	for _, d := range out.Snapshot.Domains {
		if len(d.Networks) == 0 {
			t.Tolerate("cannot update the ledger", t.Store.DeleteDomain(d.File))
		}
	}
	if err != nil {
		return fmt.Errorf("end the connections that the policy forbids: %w", err)
	}
	return nil
}

// withoutRecord returns the addresses that have elements in the policy tables, and no record.
func (o *Outcome) withoutRecord() []netip.Addr {
	addrs := slices.Clone(o.Policy.Orphans)
	for _, d := range o.Snapshot.Domains {
		for _, n := range d.Networks {
			for _, m := range n.Unrecorded {
				addrs = append(addrs, m.Addrs...)
			}
		}
	}
	return addrs
}

// updateMembers is updatePorts for the policy tables. It declines a change of identity,
// after which the container's connections must be judged again.
func (t *tx) updateMembers(ctx context.Context, change desired.Change) bool {
	for i, after := range change.ScopesAfter {
		if before := change.ScopesBefore[i]; len(before.Members) == len(after.Members) && !reflect.DeepEqual(before.Members, after.Members) {
			return false
		}
	}
	commits, err := t.policyTables().Update(ctx, change.ScopesBefore, change.ScopesAfter)
	t.lastStamp = t.lastStamp.after(commits)
	return err == nil && (commits == 0 || t.readStamp(ctx) == t.lastStamp)
}

// ForgetConnections deletes those of an attachment that has been withdrawn from under a
// policy. It must come before the addresses are freed.
func (h *Host) ForgetConnections(rec *model.Attachment) error {
	domains, err := h.Store.Domains()
	if (desired.Snapshot{Domains: domains}).DomainOf(rec.Network.Name) == nil {
		return err
	}
	// By the time of a retry, an address may have a new owner.
	holders, err := h.Store.Holders(rec.Network.Name)
	if err != nil {
		return err
	}
	return flows.Forget(slices.DeleteFunc(rec.Addrs(), func(addr netip.Addr) bool { return holders[addr] != "" && holders[addr] != rec.Key() }))
}
