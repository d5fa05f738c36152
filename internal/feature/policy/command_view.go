package policy

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"

	"nomad-bridge-cni/internal/core/command"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/inspect"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// errNoNetwork keeps a command that has nothing to look at from passing for one that has found nothing wrong.
var errNoNetwork = errors.New("no container has been on a network of this machine, so nothing is known of any job; " +
	"run this on a node, or see the whole cluster with `nomad-bridge policy`")

// View implements inspect.Source.
func (c commands) View(ctx context.Context, flags inspect.ViewFlags) (inspect.View, error) {
	h, err := c.OpenHost()
	if err != nil {
		return inspect.View{}, err
	}
	return openView(ctx, h, flags)
}

// openView reads the ledger, and returns the view that the flags choose. A draft can also be tried on
// networks that are under no policy yet.
func openView(ctx context.Context, h *reconcile.Host, flags inspect.ViewFlags) (inspect.View, error) {
	contents, err := h.WholeContents()
	if err != nil {
		return inspect.View{}, err
	}
	s := contents.Snapshot
	realm, stored, err := storedRealm(s, flags.Network)
	if err != nil {
		return inspect.View{}, err
	}

	v := inspect.View{InForce: &spec.Policy{}}
	switch {
	case stored:
		v.InForce, err = spec.Parse(realm.Text)
		if err != nil {
			return inspect.View{}, err
		}
	case flags.Draft == "":
		return inspect.View{}, command.Usagef("no policy is in force; set \"policyFile\" and run `policy apply`, or try a file with --file")
	case len(s.Networks) == 0 && len(flags.Ends) == 0:
		return inspect.View{}, errNoNetwork
	default:
		realm = trialRealm(s, flags.Network)
	}
	if flags.Draft != "" {
		realm.File = flags.Draft
		realm.Text, err = readPolicy(flags.Draft)
		if err != nil {
			return inspect.View{}, command.Usage(err)
		}
	}
	if len(flags.Ends) > 0 {
		v.Firewall = desired.Of(s, desired.Facts{}).Rules
	}
	if jobs, anyWorkload := flags.NamedJobs(); anyWorkload {
		census := askAgentProgram(ctx, h.Where, jobs...)
		v.Outsiders, v.Unchecked = realm.outsiders(census), census.Failure
	}
	v.Evaluator, err = evaluatorOf(withAllLookups(h.Store, realmsWith(s, realm)[0]))
	if err == nil && slices.ContainsFunc(flags.Ends, v.NamesService) {
		v.Services, err = servicesOn(h, v.ServiceDomain)
	}
	return v, err
}

func servicesOn(h *reconcile.Host, domain string) (all []model.Service, err error) {
	for _, lister := range reconcile.Implementing[reconcile.ServiceLister](h.Features) {
		services, err := lister.ListServices(h.Store, domain)
		if err != nil {
			return nil, err
		}
		all = append(all, services...)
	}
	return all, nil
}

// storedRealm returns the realm of a network, or the only one if network is empty.
func storedRealm(s desired.Snapshot, network string) (realm StoredRealm, found bool, err error) {
	if network != "" && s.Network(network) == nil {
		return realm, false, command.Usagef("--network: no container has been on a network %q; `list` shows those in use", network)
	}
	realms := slices.DeleteFunc(slices.Clone(PartOf(s).Realms), func(d StoredRealm) bool {
		lacksNetwork := network != "" && d.Network(network) == nil
		return len(d.Networks) == 0 || lacksNetwork
	})
	switch len(realms) {
	case 0:
		return realm, false, nil
	case 1:
		return realms[0], true, nil
	}
	return realm, false, command.Usagef("this host has %d policy files in force; choose one with --network", len(realms))
}

// trialRealm returns a realm without a file, of one network or, if that is empty, of all.
func trialRealm(s desired.Snapshot, network string) StoredRealm {
	var realm StoredRealm
	for _, n := range s.Networks {
		if network == "" || n.Name == network {
			realm.Networks = append(realm.Networks, Network{Name: n.Name})
		}
	}
	return realm
}

// RealmFor implements inspect.Source.
func (c commands) RealmFor(_ context.Context, file string) (*spec.Realm, error) {
	if os.Geteuid() != 0 { // Only root can read the ledger.
		return nil, nil
	}
	h, err := c.OpenHost()
	if err != nil {
		return nil, err
	}
	realm, err := realmToCheck(h, file)
	return &realm, err
}

// realmToCheck returns the realm of a file that is in force. Any other file may be meant for any
// network, so its realm has them all.
func realmToCheck(h *reconcile.Host, file string) (spec.Realm, error) {
	contents, err := h.WholeContents()
	if err != nil {
		return spec.Realm{}, err
	}
	path, err := filepath.Abs(file)
	if err != nil {
		return spec.Realm{}, err
	}
	realm := trialRealm(contents.Snapshot, "")
	if stored := PartOf(contents.Snapshot).realmWith(path); stored != nil {
		realm = *stored
	}
	return realmsWith(contents.Snapshot, realm)[0], nil
}
