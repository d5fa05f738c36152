package reconcile

import (
	"errors"
	"maps"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/host/flows"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/desired"
)

// Outcome is what a comparison found. On the fast path it has only the port sets of
// the edit's own attachment.
type Outcome struct {
	Snapshot desired.Snapshot
	State    desired.State
	Drift    []model.Drift
	Firewall firewall.Report
	Policy   PolicyReport
	// AdminChains are those in which the operator has rules, or has lost some.
	AdminChains []model.AdminChain

	// stamp is valid if the rules are known to be in order.
	stamp     stamp
	rulesErrs map[model.Backend]error
	// removalErrs are those of rulesErrs that may have left a removed container's rules in place.
	removalErrs map[model.Backend]error
	// mending says that the comparison changes the kernel, and does not only look.
	mending bool
	// transitErr is why the host may forward between its own networks. leaveTransit has
	// its table stay as it is, as when those networks are not known.
	transitErr   error
	leaveTransit bool
	// policyErr is why the policy tables may be wrong, and endErr why connections that
	// they forbid may live on.
	policyErr, endErr error
	linkErrs          map[string]error
	// clusterErr is why the tables of cluster networks may be wrong, and overlayErr their routes.
	clusterErr, overlayErr error
	// demoted are the addresses on other nodes whose connections are to be judged again.
	demoted map[netip.Addr]bool
	// outranked are the running containers from which the edit has taken a port.
	outranked []desired.Rival
	// newNetwork says that the edit has stored a network that is new or has changed.
	newNetwork bool
	// due are the attachments whose driver is to restore their rules.
	due        []*model.Attachment
	restoreErr error
	// firewalld says that it runs, and zoningDue that it is to be compared.
	firewalld, zoningDue bool
	zoningErr            error
	// disowned are the networks that are being left to other plugins.
	disowned []model.Network
	switched []model.Switched
}

// addRules adds a round's report. Only the last one tells who else has rules.
func (o *Outcome) addRules(round firewall.Report) {
	o.Firewall.Stock, o.Firewall.OrphanPorts, o.Firewall.Unread, o.Firewall.Fault = nil, nil, false, nil
	o.Firewall.Merge(round)
	o.addDrift(round.Drift)
}

func (o *Outcome) addLinks(report hostnet.Report) {
	o.addDrift(report.Drift)
	o.switched = append(o.switched, report.Switched...)
	if o.linkErrs == nil {
		o.linkErrs = map[string]error{}
	}
	maps.Copy(o.linkErrs, report.Errs)
}

func (o *Outcome) addDrift(drift []model.Drift) {
	for _, d := range drift {
		if !slices.Contains(o.Drift, d) {
			o.Drift = append(o.Drift, d)
		}
	}
}

// Err returns everything that failed.
func (o *Outcome) Err() error {
	err := errors.Join(o.RulesErr(), o.restoreErr, o.zoningErr, o.overlayErr, o.transitErr, o.adminErr(nil))
	for _, name := range slices.Sorted(maps.Keys(o.linkErrs)) {
		err = errors.Join(err, o.linkErrs[name])
	}
	return err
}

// RulesErr returns why the rules of either backend are not known to be in order.
func (o *Outcome) RulesErr() error { return o.joinRulesErrs(o.rulesErrs) }

// joinRulesErrs joins the backends' errors with those of the tables that belong to neither.
func (o *Outcome) joinRulesErrs(backends map[model.Backend]error) error {
	err := errors.Join(backends[model.IPTables], backends[model.NFTables], o.policyErr, o.endErr, o.clusterErr)
	if o.Firewall.Unread {
		err = errors.Join(err, errors.New("some of the host's rules could not be read; check that `iptables-save` and `nft list ruleset` work"))
	}
	return err
}

// errOf returns what has kept an edit from taking effect.
func (o *Outcome) errOf(e Edit) error {
	switch removing := e.Put != nil && e.Put.Phase == model.Removing; {
	case e.Disown != nil:
		return o.RulesErr()
	case e.Remove != nil || (removing && e.Put.StockRules && len(e.Put.Addrs()) > 0):
		return o.joinRulesErrs(o.removalErrs) // stock plugins choose their own backend
	case removing:
		return errors.Join(o.removalErrs[e.Put.Network.Backend], o.policyErrFor(e.Put.Network))
	case e.Put != nil:
		err := o.ErrFor(e.Put.Network)
		for _, iface := range e.Put.Interfaces {
			for _, veth := range iface.Veths {
				err = errors.Join(err, o.linkErrs[veth.Name])
			}
		}
		return err
	case e.Network != nil:
		return o.ErrFor(*e.Network)
	case e.Access != nil:
		return cnierr.Host.Wrap(o.rulesErrs[e.Access.Backend])
	case e.HostLease != nil:
		return o.linkErrs[e.HostLease.Link.Name]
	case e.Mesh != nil || e.Remote != nil:
		return errors.Join(o.policyErr, o.endErr, o.clusterErr, o.overlayErr)
	}
	return nil
}

// ErrFor returns what keeps a network from working.
func (o *Outcome) ErrFor(n model.Network) error {
	err := errors.Join(o.rulesErrs[n.Backend], o.policyErrFor(n), o.adminErr(&n))
	if n.Spans != nil { // a peer that is out of reach is no reason to refuse a container
		err = errors.Join(err, o.clusterErr)
	}
	if n.Links.Forward4 || n.Links.Forward6 || n.Links.DelegateForwards {
		err = errors.Join(err, o.linkErrs[""], o.transitErr)
	}
	for _, name := range linkNames(n.Links) {
		err = errors.Join(err, o.linkErrs[name])
	}
	return cnierr.Host.Wrap(err)
}

func (o *Outcome) policyErrFor(n model.Network) error {
	if o.Snapshot.DomainOf(n.Name) == nil {
		return nil
	}
	return errors.Join(o.policyErr, o.endErr)
}

// mendedFlush reports whether an edit has restored, in passing, the lost rules of other
// containers. Those of a network that it brings in are missing without being lost.
func (o *Outcome) mendedFlush(e Edit) bool {
	return o.Firewall.Flushed && !o.newNetwork && slices.ContainsFunc(o.Snapshot.In(model.Attached), func(rec *model.Attachment) bool { return rec != e.Put })
}

// evictFlows deletes the UDP flows that began while the rules were wrong. Those of
// the edit's own attachment, which may be nil, are its caller's to deal with.
func (o *Outcome) evictFlows(own *model.Attachment) error {
	rewired := slices.DeleteFunc(slices.Clone(o.Firewall.Rewired), func(addr netip.Addr) bool { return own != nil && own.Has(addr) })
	others := slices.ContainsFunc(o.Snapshot.In(model.Attached), func(rec *model.Attachment) bool { return own == nil || rec.Key() != own.Key() })
	if len(rewired) == 0 && (!o.Firewall.Flushed || !others) {
		return nil
	}
	return flows.Mended(o.State.Rules, rewired)
}
