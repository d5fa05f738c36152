package cluster

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"slices"

	"nomad-bridge-cni/internal/feature/cluster/overlay"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/plan"
)

// notYetError is the fault of a cluster network's plan that the agent has yet to mend.
type notYetError string

func (e notYetError) Error() string { return string(e) }
func (notYetError) Unwrap() error   { return plan.ErrNotYet }

// Localize implements reconcile.Localizer. It gives the network the node's own subnets and MTU.
//
// The membership's settings count, since the other nodes have agreed to them. The configuration may ask for
// others that are not in force yet, and a runtime's copy of it may be old. It must only have the same families.
func (Feature) Localize(store ledger.Store, cfg *config.Network) (*config.Network, error) {
	settings := SettingsOf(cfg)
	if settings == nil {
		return cfg, nil
	}
	membership, err := membershipFor(FilesIn(store), cfg, settings)
	if err != nil {
		// A DEL still needs a configuration. OnSubnets cannot fail when it is given no subnet.
		own, _ := cfg.OnSubnets(nil)
		return own, cmp.Or(settings.checkFixedSubnets(cfg), err)
	}
	own, err := cfg.OnSubnets(membership.Self.Subnets)
	own.Spans = membership.Prefixes()
	own.DefaultMTU = overlay.ContainerMTU(membership.Cluster, membership.Self)
	return own, cmp.Or(settings.checkFixedSubnets(cfg), err, checkPolicyTaken(store, cfg.Name, settings))
}

// checkPolicyTaken fails if the agent has yet to write the policy's variable to its file. A network
// that is stored has a last good policy, or none is in force there yet.
func checkPolicyTaken(store ledger.Store, network string, settings *Settings) error {
	if settings.PolicyVariable == "" {
		return nil
	}
	_, err := os.Stat(settings.PolicyFile)
	if !errors.Is(err, fs.ErrNotExist) || store.Network(network) != nil {
		return nil
	}
	return cnierr.Retry.Errorf("network %s: %w; start %s, and run `nomad-bridge policy push --variable %s FILE` if there is no such variable",
		network, notYetError("this node has not taken its policyFile from the variable yet"), agentName, settings.PolicyVariable)
}

// membershipFor returns the node's membership, if the configuration agrees with it.
func membershipFor(files Files, cfg *config.Network, settings *Settings) (*topology.Membership, error) {
	m, err := files.Membership(cfg.Name)
	fixed := cfg.FixedSubnets()
	switch {
	case err != nil:
		return nil, err
	case m == nil:
		return nil, cnierr.Retry.Errorf("network %s: %w; start nomad-bridge-agent, which claims one, and read its log if it runs already",
			cfg.Name, notYetError("this node has no subnet yet"))
	case !m.HasFamiliesOf(settings.Cluster):
		return nil, config.Faultf("cluster.ranges", "differs from what this node joined network %s with, where it has %v of %v",
			cfg.Name, m.Self.Subnets, m.Prefixes()).Fixf("put the ranges back, or see the log of nomad-bridge-agent")
	case fixed != nil && !slices.Equal(fixed, m.Self.Subnets):
		return nil, config.Faultf(Key, "network %s asks for %v, but the other nodes route %v to this one", cfg.Name, fixed, m.Self.Subnets).
			Fixf("put the subnet back, or restart nomad-bridge-agent to have it claim the new one")
	}
	return m, nil
}
