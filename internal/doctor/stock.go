package doctor

import (
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/conflist"
	"nomad-bridge-cni/internal/doctor/trace"
	"nomad-bridge-cni/internal/firewall/iptables"
	"nomad-bridge-cni/internal/lease"
	"nomad-bridge-cni/internal/liveness"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/rtnl"
	"nomad-bridge-cni/pkg/portmap"
)

// masqueraded is an address in use on a network where stock plugins write an
// iptables rule for each. Its lease outlasts a flush of those rules.
type masqueraded struct {
	lease.Lease
	network string
	dir     lease.Dir
}

// findMasqueraded must run before the rules and the records are read, so that
// these show every ADD that it takes for finished.
func (x *exam) findMasqueraded() (found []masqueraded) {
	search := func(network string, dir lease.Dir) {
		leases, _ := dir.List(nil) // the search for leftovers reports a failure
		for _, l := range leases {
			if l.ContainerID != "" && l.Owner != lease.Unknown {
				found = append(found, masqueraded{l, network, dir})
			}
		}
	}
	if x.isBuiltIn(conflist.NomadNetwork) {
		for _, dir := range conflist.NomadLeaseDirs() {
			search(conflist.NomadNetwork, dir)
		}
	}
	for _, file := range x.Files {
		if !file.InForce() || file.Network != nil {
			continue
		}
		cfg, err := file.Wrapped()
		if err != nil {
			continue
		}
		for _, d := range cfg.Delegates {
			if l := d.Link; l != nil && l.Masquerade && l.MasqBackend != model.NFTables && l.IPAM.LeaseDir != "" {
				search(file.Name, lease.Dir(l.IPAM.LeaseDir))
			}
		}
	}
	return slices.DeleteFunc(found, func(m masqueraded) bool {
		scan := x.scan()
		return scan.Err() != nil || scan.Adding(m.ContainerID) || !slices.ContainsFunc(scan.Users(m.Addr), func(u liveness.User) bool { return u.Container })
	})
}

// addMasqueraded notes an address with its stock container, which may have no rule left.
func (x *exam) addMasqueraded(m masqueraded) {
	owner := portmap.Owner{Network: m.network, ContainerID: m.ContainerID}
	key := model.KeyOf(config.SafeID(m.ContainerID), m.IfName)
	recorded := x.host.Store.Recorded(key)
	// An old lease can name an address that another container has now.
	if recorded || slices.ContainsFunc(x.containers, func(c runningContainer) bool { return c.Owner != owner && slices.Contains(c.addrs, m.Addr) }) {
		return
	}
	at := slices.IndexFunc(x.containers, func(c runningContainer) bool { return c.Owner == owner })
	if at < 0 {
		at, x.containers = len(x.containers), append(x.containers, runningContainer{Owner: owner})
	}
	c := &x.containers[at]
	if c.masqueraded = append(c.masqueraded, m); !slices.Contains(c.addrs, m.Addr) {
		c.addrs = append(c.addrs, m.Addr)
	}
}

// checkStockRules finds stock containers that have lost rules of their own.
func (x *exam) checkStockRules(r *trace.Ruleset, family model.Family) {
	if r.Listing == nil {
		return
	}
	for _, c := range x.containers {
		unmasked := slices.ContainsFunc(c.masqueraded, func(m masqueraded) bool {
			now, _ := m.dir.Read(m.Addr) // a DEL frees the lease before the rule
			return now == m.Lease && model.FamilyOf(m.Addr) == family && !r.Jumps("POSTROUTING", c.ChainName(""))
		})
		ports := iptables.Chain{Table: "nat", Name: c.ChainName("DN-")}
		unmapped := len(r.Rules[ports]) > 0 && !r.Jumps(portmap.DNATChain, ports.Name)
		if len(c.masqueraded) > 0 && (unmasked || unmapped) {
			x.report(Finding{Severity: Error, Code: RulesMissing, Network: c.Network, Details: []string{fmt.Sprintf("%s %v", c, c.addrs)},
				Cause: "stock containers have lost their masquerading or their ports, as after a firewall reload",
				Fix:   "replace those allocations with `nomad alloc stop`; repair restores only what this plugin attached"})
		}
	}
}

// isBuiltIn reports whether a name is that of Nomad's own network, and of no conflist.
func (x *exam) isBuiltIn(network string) bool {
	return network == conflist.NomadNetwork && !slices.ContainsFunc(x.Files, func(f *conflist.File) bool { return f.Name == network })
}

// findBuiltIn describes Nomad's built-in network, which has no conflist, by the
// bridge that its stock containers are on.
func (x *exam) findBuiltIn() *config.Network {
	for _, c := range x.containers {
		if c.record != nil || !x.isBuiltIn(c.Network) || len(c.addrs) == 0 {
			continue
		}
		bridge := x.linkTo(c.addrs[0])
		if bridge == nil || bridge.Kind != "bridge" {
			continue
		}
		own, _ := rtnl.Host.UsableAddrs(bridge.Index) // without them there is no description
		var subnets []netip.Prefix
		for _, gateway := range own {
			if slices.ContainsFunc(c.addrs, gateway.Contains) {
				subnets = append(subnets, gateway.Masked())
			}
		}
		if cfg, err := conflist.Nomad(bridge.Name, subnets); err == nil {
			return cfg
		}
	}
	return nil
}
