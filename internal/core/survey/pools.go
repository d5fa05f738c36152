package survey

import (
	"errors"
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
func CountLeases(networks []model.Network) (uses []PoolUse, err error) {
	seen := map[string]bool{}
	for _, n := range networks {
		if seen[n.Name+n.Revision()] {
			continue
		}
		seen[n.Name+n.Revision()] = true
		earlier := len(uses)
		for _, pool := range n.Pools {
			if pool.Dir == "" {
				continue
			}
			leased, listErr := ipam.Dir(pool.Dir).Addrs()
			// The built-in network's description names the directory of recent releases.
			if dirs := conflist.NomadLeaseDirs(); len(leased) == 0 && listErr == nil && ipam.Dir(pool.Dir) == dirs[0] {
				leased, listErr = dirs[1].Addrs()
			}
			err = errors.Join(err, listErr)
			for _, r := range pool.Ranges {
				at := slices.IndexFunc(uses, func(u PoolUse) bool { return u.Network == n.Name && u.Subnet == r.Subnet })
				if at < 0 {
					at, uses = len(uses), append(uses, PoolUse{Network: n.Name, Subnet: r.Subnet})
				}
				if at < earlier {
					continue
				}
				size, _ := new(big.Float).SetInt(r.Size()).Float64()
				uses[at].Size += size
				for addr := range leased {
					if r.Contains(addr) {
						uses[at].Leased++
					}
				}
			}
		}
	}
	return uses, err
}
