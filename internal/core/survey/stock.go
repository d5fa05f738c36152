package survey

import (
	"slices"

	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad/conflist"
	"nomad-bridge-cni/pkg/portmap"
)

// Masqueraded is an address in use on a network where stock plugins write an
// iptables rule for each. Its lease outlasts a flush of those rules.
type Masqueraded struct {
	ipam.Lease
	network string
	Dir     ipam.Dir
}

// findMasqueraded must run before the rules and the records are read, so that
// these show every ADD that it takes for finished.
func (x *Survey) findMasqueraded() (found []Masqueraded) {
	search := func(network string, dir ipam.Dir) {
		leases, _ := dir.List(nil) // the search for leftovers reports a failure
		for _, l := range leases {
			if l.ContainerID != "" && l.Owner != ipam.UnknownOwner {
				found = append(found, Masqueraded{l, network, dir})
			}
		}
	}
	if x.IsBuiltIn(conflist.NomadNetwork) {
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
				search(file.Name, ipam.Dir(l.IPAM.LeaseDir))
			}
		}
	}
	return slices.DeleteFunc(found, func(m Masqueraded) bool {
		scan := x.scan()
		return scan.Err() != nil || scan.Adding(m.ContainerID) || !slices.ContainsFunc(scan.Users(m.Addr), func(u liveness.User) bool { return u.Container })
	})
}

// addMasqueraded notes an address with its stock container, which may have no rule left.
func (x *Survey) addMasqueraded(m Masqueraded) {
	owner := portmap.Owner{Network: m.network, ContainerID: m.ContainerID}
	key := model.KeyOf(config.SafeID(m.ContainerID), m.IfName)
	recorded := x.Host.Store.Recorded(key)
	// An old lease can name an address that another container has now.
	if recorded || slices.ContainsFunc(x.Containers, func(c Container) bool { return c.Owner != owner && slices.Contains(c.Addrs, m.Addr) }) {
		return
	}
	at := slices.IndexFunc(x.Containers, func(c Container) bool { return c.Owner == owner })
	if at < 0 {
		at, x.Containers = len(x.Containers), append(x.Containers, Container{Owner: owner})
	}
	c := &x.Containers[at]
	if c.Masqueraded = append(c.Masqueraded, m); !slices.Contains(c.Addrs, m.Addr) {
		c.Addrs = append(c.Addrs, m.Addr)
	}
}
