package plan

import "nomad-bridge-cni/internal/config"

// checkPolicy refuses a policy file on a network whose packets could get round it.
func (p *Plan) checkPolicy() {
	if p.Config.PolicyFile == "" {
		return
	}
	refuse := func(cause string, args ...any) *config.Error {
		fault := config.Faultf("policyFile", cause, args...)
		p.fail(fault)
		return fault
	}
	if len(p.Links) == 0 {
		refuse("no delegate is known to make the container's interface").Fixf("use bridge or ptp, or remove the key")
	}
	for _, l := range p.Links {
		switch {
		case !l.IsVeth():
			refuse("the traffic of %s (%s) does not pass the host's firewall", l.Field, l.Type).Fixf("use bridge or ptp, or remove the key")
		case !l.Gateway:
			refuse("the host does not route for %s, so its bridge may hold other machines", l.Field).Fixf(`set "isGateway": true there`)
		case l.VLAN != 0 || l.VLANFiltering:
			refuse("%s uses VLANs, whose tagged frames a policy drops", l.Field).Fixf("give each VLAN a bridge of its own")
		case len(l.IPAM.Ranges) == 0 || l.SLAAC != 0:
			refuse("the addresses of %s are not known before its containers run", l.Field).Fixf("use host-local, without SLAAC")
		}
	}
}
