package plan

import "nomad-bridge-cni/internal/model/config"

// checkPolicy refuses a policy file on a network whose packets could get round it.
func (p *Plan) checkPolicy() {
	if p.Config.PolicyFile == "" {
		return
	}
	refuse := func(fix, cause string, args ...any) {
		p.fail(config.Faultf("policyFile", cause, args...).Fixf("%s", fix))
	}
	if len(p.Links) == 0 {
		refuse("use bridge or ptp, or remove the key", "no delegate is known to make the container's interface")
	}
	for _, l := range p.Links {
		switch {
		case !l.IsVeth():
			refuse("use bridge or ptp, or remove the key", "the traffic of %s (%s) does not pass the host's firewall", l.Field, l.Type)
		case !l.Gateway:
			refuse(`set "isGateway": true there`, "the host does not route for %s, so its bridge may hold other machines", l.Field)
		case l.VLAN != 0 || l.VLANFiltering:
			refuse("give each VLAN a bridge of its own", "%s uses VLANs, whose tagged frames a policy drops", l.Field)
		case len(l.IPAM.Ranges) == 0 || l.SLAAC != 0:
			refuse("use host-local, without SLAAC", "the addresses of %s are not known before its containers run", l.Field)
		}
	}
}
