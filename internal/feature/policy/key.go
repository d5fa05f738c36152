package policy

import (
	"path/filepath"

	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/plan"
)

// Key is the feature's key in a conflist.
const Key = "policyFile"

// file is the value of the key: the absolute path of a policy file.
type file string

func (file) Key() string { return Key }

// FileOf returns the policy file that a configuration names, or "".
func FileOf(cfg *config.Network) string { return string(config.SettingsOf[file](cfg)) }

// Keys implements config.Extension.
func (Feature) Keys() []string { return []string{Key} }

// ReadKeys implements config.Extension.
func (Feature) ReadKeys(r config.Reader, n *config.Network) {
	if !r.Has(Key) {
		return
	}
	path := config.Read(r, Key, "")
	if !filepath.IsAbs(path) {
		r.Failf(Key, "%q is not an absolute path", path).Fixf(`write it like "/etc/nomad-bridge-cni/policy.json"`)
	}
	n.AddSettings(file(filepath.Clean(path)))
	n.Kernel.NFTables = true
	n.Kernel.BridgeFilter = true
	n.Kernel.Guards = true
}

// CheckKeys implements config.Extension. It checks nothing, because only a plan knows enough of the
// delegates: see CheckPlan.
func (Feature) CheckKeys(config.Reader, *config.Network) {}

// CheckPlan implements reconcile.PlanChecker. It refuses a network whose packets could get round the policy.
func (Feature) CheckPlan(p *plan.Plan) error {
	if FileOf(p.Config) == "" {
		return nil
	}
	const useVeths = "use bridge or ptp, or remove the key"
	if len(p.Links) == 0 {
		return config.Faultf(Key, "no delegate is known to make the container's interface").Fixf(useVeths)
	}
	for _, l := range p.Links {
		switch {
		case !l.MakesVeth():
			return config.Faultf(Key, "the traffic of %s (%s) does not pass the host's firewall", l.Field, l.Type).Fixf(useVeths)
		case !l.Gateway:
			return config.Faultf(Key, "the host does not route for %s, so its bridge may hold other machines", l.Field).
				Fixf(`set "isGateway": true there`)
		case l.VLAN != 0 || l.VLANFiltering:
			return config.Faultf(Key, "%s uses VLANs, whose tagged frames a policy drops", l.Field).
				Fixf("give each VLAN a bridge of its own")
		case len(l.IPAM.Ranges) == 0 || l.SLAAC != 0:
			return config.Faultf(Key, "the addresses of %s are not known before its containers run", l.Field).
				Fixf("use host-local, without SLAAC")
		}
	}
	return nil
}
