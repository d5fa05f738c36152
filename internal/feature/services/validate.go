package services

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/plan"
)

// CheckPlan implements reconcile.PlanChecker. It refuses a network whose packets do not pass the host's rules.
func (Feature) CheckPlan(p *plan.Plan) error {
	isGateway := func(l *plan.Link) bool { return l.Gateway }
	switch {
	case SettingsOf(p.Config) == nil:
		return nil
	case !slices.ContainsFunc(p.Links, isGateway):
		return config.Faultf(Key, "the host is not the containers' gateway, so it cannot lead them to services").
			Fixf(`use ptp, or bridge with "isGateway": true, or remove the key`)
	case len(p.Network.Gateways()) == 0:
		return config.Faultf(Key, "the gateway, which is the containers' nameserver, is not known before they run").
			Fixf("use host-local, or remove the key")
	}
	return nil
}

// Validate implements reconcile.Feature. It refuses ranges that would take addresses from another network, and a
// network that would take theirs. It looks at the host only for a range that is new.
func (Feature) Validate(c reconcile.Change) error {
	before := RangesInForce(c.Before)
	for _, r := range RangesInForce(c.After) {
		isNew := !slices.Contains(before, r)
		networks := c.ChangedNetworks()
		if isNew {
			networks = c.After.InForce()
		}
		err := checkNetworks(r, networks)
		if err == nil && isNew {
			err = checkHost(r)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func overlapFault(r netip.Prefix, what string) error {
	return config.Faultf(Key+".ranges", "%s overlaps %s", r, what).Fixf("choose a range that `ip route` does not show")
}

func checkNetworks(r netip.Prefix, networks []model.Network) error {
	for _, n := range networks {
		for _, subnet := range slices.Concat(n.Spans, n.PoolSubnets()) {
			if r.Overlaps(subnet) {
				return overlapFault(r, fmt.Sprintf("%s of network %s", subnet, n.Name))
			}
		}
	}
	return nil
}

// checkHost fails if a range overlaps the network of one of the host's addresses, or holds one of its routes. A wider
// route, as for all of 172.16.0.0/12, says little about which addresses are in use.
func checkHost(r netip.Prefix) error {
	addrs, addrsErr := rtnl.Host.Addrs(0)
	routes, routesErr := rtnl.Routes(unix.AF_UNSPEC)
	sink, sinkErr := rtnl.Host.LinkNamed(SinkName)
	if err := errors.Join(addrsErr, routesErr, sinkErr); err != nil {
		return err
	}
	for _, a := range addrs {
		if r.Overlaps(a.Prefix) {
			return overlapFault(r, fmt.Sprintf("the network of the host's address %s", a.Prefix))
		}
	}
	for _, route := range routes {
		inside := route.Dst.Bits() >= r.Bits() && r.Overlaps(route.Dst)
		isOurs := sink != nil && route.Link == sink.Index
		if inside && !isOurs {
			return overlapFault(r, fmt.Sprintf("the host's route to %s", route.Dst))
		}
	}
	return nil
}
