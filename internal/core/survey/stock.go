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

// findMasqueraded returns the leases of running containers on such networks. It must run before
// the rules and the records are read, so that those show every ADD that it has seen finished.
func (x *Survey) findMasqueraded() (found []Masqueraded) {
	if x.IsBuiltIn(conflist.NomadNetwork) {
		for _, dir := range conflist.NomadLeaseDirs() {
			found = append(found, leasesIn(conflist.NomadNetwork, dir)...)
		}
	}
	for _, file := range x.Files {
		for _, dir := range masqueradedDirs(file) {
			found = append(found, leasesIn(file.Name, dir)...)
		}
	}
	return slices.DeleteFunc(found, func(m Masqueraded) bool { return !x.isRunning(m) })
}

// masqueradedDirs returns the lease directories of a stock conflist's entries that masquerade with iptables.
func masqueradedDirs(file *conflist.File) (dirs []ipam.Dir) {
	if !file.InForce() || file.Network != nil {
		return nil
	}
	cfg, err := file.Wrapped()
	if err != nil {
		return nil
	}
	for _, d := range cfg.Delegates {
		usesIPTables := d.Link != nil && d.Link.Masquerade && d.Link.MasqBackend != model.NFTables
		if usesIPTables && d.Link.IPAM.LeaseDir != "" {
			dirs = append(dirs, ipam.Dir(d.Link.IPAM.LeaseDir))
		}
	}
	return dirs
}

func leasesIn(network string, dir ipam.Dir) (found []Masqueraded) {
	leases, _ := dir.List(nil) // The search for leftovers reports a failure.
	for _, l := range leases {
		if l.ContainerID != "" && l.Owner != ipam.UnknownOwner {
			found = append(found, Masqueraded{Lease: l, network: network, Dir: dir})
		}
	}
	return found
}

// isRunning reports whether a container is known to have the address, and its ADD has finished.
func (x *Survey) isRunning(m Masqueraded) bool {
	scan := x.scan()
	if scan.Err() != nil || scan.Adding(m.ContainerID) {
		return false
	}
	return slices.ContainsFunc(scan.Users(m.Addr), func(u liveness.User) bool { return u.Container })
}

// addMasqueraded notes an address with its stock container, which may have no rule left.
func (x *Survey) addMasqueraded(m Masqueraded) {
	owner := portmap.Owner{Network: m.network, ContainerID: m.ContainerID}
	recorded := x.Host.Store.Recorded(model.KeyOf(config.SafeID(m.ContainerID), m.IfName))
	// An old lease can name an address that another container has now.
	taken := slices.ContainsFunc(x.Containers, func(c Container) bool { return c.Owner != owner && slices.Contains(c.Addrs, m.Addr) })
	if recorded || taken {
		return
	}
	at := slices.IndexFunc(x.Containers, func(c Container) bool { return c.Owner == owner })
	if at < 0 {
		at = len(x.Containers)
		x.Containers = append(x.Containers, Container{Owner: owner})
	}
	c := &x.Containers[at]
	c.Masqueraded = append(c.Masqueraded, m)
	if !slices.Contains(c.Addrs, m.Addr) {
		c.Addrs = append(c.Addrs, m.Addr)
	}
}
