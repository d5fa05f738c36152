package survey

import (
	"errors"
	"maps"
	"math/big"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// PoolUse is how many of a network's addresses in one subnet are leased.
type PoolUse struct {
	Network string
	Subnet  netip.Prefix
	// Size is not exact for the largest IPv6 ranges.
	Size   float64
	Leased int
}

// CountLeases counts host-local's leases. Where networks has several descriptions of a
// subnet, the first counts.
func CountLeases(networks []model.Network) ([]PoolUse, error) {
	var uses []PoolUse
	var errs []error
	seen := map[string]bool{}
	for _, n := range networks {
		if seen[n.Name+n.Revision()] {
			continue
		}
		seen[n.Name+n.Revision()] = true
		more, err := countNetwork(n)
		errs = append(errs, err)
		for _, use := range more {
			counted := slices.ContainsFunc(uses, func(u PoolUse) bool { return u.Network == use.Network && u.Subnet == use.Subnet })
			if !counted {
				uses = append(uses, use)
			}
		}
	}
	return uses, errors.Join(errs...)
}

// countNetwork adds up the ranges that one description of a network has in each subnet.
func countNetwork(n model.Network) (uses []PoolUse, err error) {
	for _, pool := range n.Pools {
		if pool.Dir == "" {
			continue
		}
		leased, listErr := leasedAddrs(ipam.Dir(pool.Dir))
		err = errors.Join(err, listErr)
		for _, r := range pool.Ranges {
			at := slices.IndexFunc(uses, func(u PoolUse) bool { return u.Subnet == r.Subnet })
			if at < 0 {
				at = len(uses)
				uses = append(uses, PoolUse{Network: n.Name, Subnet: r.Subnet})
			}
			size, _ := new(big.Float).SetInt(r.Size()).Float64()
			uses[at].Size += size
			for _, addr := range leased {
				if r.Contains(addr) {
					uses[at].Leased++
				}
			}
		}
	}
	return uses, err
}

func leasedAddrs(dir ipam.Dir) ([]netip.Addr, error) {
	leased, err := dir.Addrs()
	// The built-in network's description names the directory of recent releases of Nomad.
	// If that is empty, an older release may be using the other.
	nomadDirs := conflist.NomadLeaseDirs()
	if len(leased) == 0 && err == nil && dir == nomadDirs[0] {
		leased, err = nomadDirs[1].Addrs()
	}
	return slices.Collect(maps.Keys(leased)), err
}
