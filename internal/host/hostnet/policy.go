package hostnet

import (
	"errors"
	"slices"

	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// ContainersIn returns the containers on a scope's links, other than those in namespaces
// that are known. It fails if a bridge has a port that a policy would cut off.
func ContainersIn(scope model.Domain, known func(model.NSID) bool) (members []model.Member, err error) {
	links, err := rtnl.Host.Links()
	if err != nil {
		return nil, err
	}
	bridges := map[int]string{}
	for _, link := range links {
		if slices.Contains(scope.Bridges, link.Name) {
			bridges[link.Index] = link.Name
		}
	}
	for _, link := range links {
		bridge, container := bridges[link.Master], link.Kind == "veth" && link.ParentNS != model.NoNSID
		if bridge != "" && !container {
			return nil, config.Faultf("policyFile", "bridge %s has the port %s, which leads to no container and would be cut off", bridge, link.Name).
				Fixf("give the network a bridge of its own")
		}
		if !container || known(link.ParentNS) || (bridge == "" && (link.Master != 0 || len(scope.PTP) == 0)) {
			continue
		}
		inside := rtnl.Namespace(link.ParentNS)
		peer, err := inside.LinkAt(link.Parent)
		prefixes, addrsErr := inside.UsableAddrs(link.Parent)
		if err := errors.Join(err, addrsErr); err != nil {
			return nil, err
		}
		var m model.Member
		for _, prefix := range prefixes {
			if scope.Covers(prefix.Addr()) {
				m.Addrs = append(m.Addrs, prefix.Addr())
			}
		}
		if peer != nil && len(m.Addrs) > 0 {
			m.Veths = []model.VethPair{{Veth: link.Name, MAC: peer.MAC, Bridge: bridge}}
			members = append(members, m)
		}
	}
	return members, nil
}
