package policy

import (
	"slices"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/model/desired"
)

// view is one realm's running containers, under its policy or under a draft. The commands that
// answer questions about a policy work on one.
type view struct {
	*spec.Evaluator
	// inForce is the realm's own policy, even if the view is under a draft.
	inForce  *spec.Policy
	snapshot desired.Snapshot
	// stored has the realm's networks.
	stored StoredRealm
	// census is empty unless the command has taken one.
	census Census
}

// viewFlags are the flags that choose a view.
type viewFlags struct {
	// network chooses its realm. It may be empty if the host has only one realm.
	network string
	// draft names a file to put in the place of the realm's policy, or is empty.
	draft string
}

func addViewFlags(cmd *cobra.Command) *viewFlags {
	var flags viewFlags
	cmd.Flags().StringVar(&flags.network, "network", "", "choose the policy of network `NAME`, if the host has several")
	cmd.Flags().StringVarP(&flags.draft, "file", "f", "", "try the policy in `FILE`, in place of the one in force")
	return &flags
}

// openView reads the ledger, and returns the view that the flags choose. A draft can also be tried on
// networks that are under no policy yet.
func openView(h *reconcile.Host, flags viewFlags) (view, error) {
	contents, err := h.WholeContents()
	if err != nil {
		return view{}, err
	}
	s := contents.Snapshot
	realm, stored, err := storedRealm(s, flags.network)
	if err != nil {
		return view{}, err
	}

	v := view{snapshot: s, inForce: &spec.Policy{}}
	switch {
	case stored:
		v.inForce, err = spec.Parse(realm.Text)
		if err != nil {
			return view{}, err
		}
	case flags.draft == "":
		return view{}, command.Usagef("no policy is in force; set \"policyFile\" and run `policy apply`, or try a file with --file")
	default:
		realm = trialRealm(s, flags.network)
	}
	if flags.draft != "" {
		realm.File = flags.draft
		realm.Text, err = readPolicy(flags.draft)
		if err != nil {
			return view{}, command.Usage(err)
		}
	}
	v.stored = realm
	v.Evaluator, err = evaluatorOf(realmsWith(s, realm)[0])
	return v, err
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
