package policy

import (
	"context"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/desired"
)

// Whatever the ledger loses, no policy ends. Each thing that a policy depends on has a stand-in:
//
//	a container's record    the label on its veth (label.go)
//	a network's file        the copy in its realm's file
//	a realm's file         the spare on disk (files.go)
//	the spare as well       the labels, which name the operator's file
//	that file as well       closedPolicy

// closedPolicy is in force while no copy of a realm's policy can be read.
const closedPolicy = `// No copy of the policy can be read, so this one stands in for it.
{"version": 1, "rules": [{"name": "the policy is lost", "select": {"namespace": "*"}, "ingress": [], "egress": []}]}`

// LostNetworks implements reconcile.NetworkKeeper.
func (Feature) LostNetworks(s desired.Snapshot) (lost []model.Network) {
	for _, d := range PartOf(s).Realms {
		for _, entry := range d.Networks {
			if s.Network(entry.Name) != nil {
				continue
			}
			if n := ledger.DecodeNetwork(entry.Name, entry.Copy); n != nil {
				lost = append(lost, *n)
			}
		}
	}
	return lost
}

// withCopies returns the realm with a copy of each of its networks, as the snapshot has them.
func withCopies(d StoredRealm, s desired.Snapshot) StoredRealm {
	d.Networks = slices.Clone(d.Networks)
	for i, entry := range d.Networks {
		d.Networks[i].Copy = nil
		if n := s.Network(entry.Name); n != nil {
			d.Networks[i].Copy = ledger.EncodeNetwork(*n)
		}
	}
	return d
}

// withLostRealms returns the part after a change, with each network back under the file that its
// veths' labels name, unless the ledger or the change knows better. It needs the whole ledger.
func withLostRealms(ctx context.Context, h *reconcile.Host, c reconcile.Change) (_ Part, err error) {
	part := PartOf(c.After)
	if !part.labelling.looked() && mayHaveLabels(ctx, h, c) {
		part.labelling, err = readLabelling()
		if err != nil {
			return part, err
		}
	}
	settled := leavingNetworks(reconcile.Change{After: c.After, Edits: c.Edits})
	for _, l := range part.labelling.labels {
		// A spare may be out of date, since no change waits for it.
		home := part.RealmOf(l.Network)
		inDoubt := home == nil || home.fromSpare
		if l.File == "" || !inDoubt || slices.Contains(settled, l.Network) {
			continue
		}
		settled = append(settled, l.Network)
		if part.realmWith(l.File) == nil {
			part = part.withRealm(StoredRealm{File: l.File, Text: textOfLost(h, l.File)})
		}
		part = part.under(l.Network, l.File)
	}
	return part, nil
}

func textOfLost(h *reconcile.Host, file string) string {
	text, err := readPolicy(file)
	if err != nil {
		h.Tolerate("the last good policy is lost, so its containers are closed", err)
		return closedPolicy
	}
	return text
}

// mayHaveLabels reports whether a host whose ledger has no policy is worth a look at all of its links.
// It spares a routine call that look, on a host that has never had a policy.
func mayHaveLabels(ctx context.Context, h *reconcile.Host, c reconcile.Change) bool {
	routine := c.Depth < reconcile.Thorough && len(c.ChangedNetworks()) == 0 && len(reconcile.EditsOf[fileChoice](c.Edits)) == 0
	if !routine || tables.MayExist(ctx, h.NFT()) {
		return true
	}
	// A network's veths are labelled all or none, so the oldest container stands for the rest.
	oldest := map[string]*model.Attachment{}
	for _, rec := range c.Before.In(model.Attached) {
		oldest[rec.Network.Name] = rec
	}
	for _, rec := range oldest {
		if slices.ContainsFunc(spec.MemberOf(rec).Veths, mayBeLabelled) {
			return true
		}
	}
	return false
}

func mayBeLabelled(veth spec.VethPair) bool {
	link, err := rtnl.Host.LinkNamed(veth.Veth)
	return err != nil || (link != nil && strings.HasPrefix(link.Alias, labelPrefix))
}

// checkKeepsIdentity refuses a new record that would turn a container whose job is known into an outsider.
func checkKeepsIdentity(c reconcile.Change, have labelling) error {
	rec := reconcile.RecordPut(c.Edits)
	if rec == nil || rec.Phase != model.Attached || rec.Job.Identified() {
		return nil
	}
	for _, veth := range spec.MemberOf(rec).Veths {
		l := have.on(veth.Veth)
		hadJob := l != nil && (l.nameless || l.Job.Identified())
		if hadJob && c.Before.Find(rec.Key()) == nil {
			return cnierr.Environment.Errorf("CNI_ARGS does not name the job of %s, which it had under the policy; "+
				"send NOMAD_NAMESPACE and NOMAD_JOB_ID", rec)
		}
	}
	return nil
}
