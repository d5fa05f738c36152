package cli

import (
	"slices"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/model/config"
)

// FeatureKeys returns the conflist keys of all features, whether or not this program has them.
func FeatureKeys() []string { return []string{"policyFile", "cluster", "services"} }

// refusingAbsent adds to features one that refuses the keys of those that are not listed. An unknown
// key earns only a warning, and a network that names a policy must not run without it.
func refusingAbsent(features reconcile.Features) reconcile.Features {
	known := features.Schema().ExtensionKeys()
	keys := slices.DeleteFunc(FeatureKeys(), func(key string) bool { return slices.Contains(known, key) })
	if len(keys) == 0 {
		return features
	}
	return append(slices.Clone(features), absent{keys: keys})
}

// absent stands for the features that a program was built without.
type absent struct {
	reconcile.Stateless
	keys []string
}

// Keys implements config.Extension.
func (a absent) Keys() []string { return a.keys }

// ReadKeys implements config.Extension.
func (a absent) ReadKeys(r config.Reader, _ *config.Network) {
	for _, key := range a.keys {
		if r.Has(key) {
			r.Failf(key, "this plugin was built without that feature").Fixf("install a build that has it, or remove the key")
		}
	}
}
