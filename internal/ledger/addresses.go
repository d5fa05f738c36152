package ledger

import (
	"crypto/sha256"
	"encoding/hex"
	"net/netip"

	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/lease"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/chain"
)

// HostLink is a host-side link and the lease of its addresses. It is written
// before the lease is taken, and covered by the network's lock.
type HostLink struct {
	Version int            `json:"version"`
	Link    model.HostLink `json:"link"`
	// Owner is the container ID under which the host holds the lease.
	Owner string `json:"owner"`
	// IPAM is the call that leased the addresses, unless they are configured.
	IPAM       *chain.Step `json:"ipam,omitempty"`
	CNIVersion string      `json:"cniVersion"`
	LeaseDir   lease.Dir   `json:"leaseDir,omitempty"`
}

// HostLink returns the state of a host-side link, or nil.
func (s Store) HostLink(name string) *HostLink { return load[HostLink](s.path(hostLinks, name)) }

// PutHostLink stores the state of a host-side link.
func (s Store) PutHostLink(h *HostLink) error {
	return s.write(s.path(hostLinks, h.Link.Name), config.Marshal(h))
}

// DeleteHostLink forgets a host-side link.
func (s Store) DeleteHostLink(name string) error { return s.remove(s.path(hostLinks, name)) }

// Guests remembers the leases in a directory that no record accounts for, such as
// those of stock containers or from before a reboot, so that a census of all
// namespaces is not repeated for each. It is a cache.
type Guests map[netip.Addr]Guest

// Guest is what is known of one such lease.
type Guest struct {
	// VacantAt is the lease's time stamp when its owner was proved gone, or 0.
	VacantAt int64 `json:"vacantAt,omitempty"`
}

func (s Store) guestsPath(dir lease.Dir) string {
	sum := sha256.Sum256([]byte(dir))
	return s.path(guests, hex.EncodeToString(sum[:8]))
}

// Guests returns nil if the directory has not been looked at since boot.
func (s Store) Guests(dir lease.Dir) Guests {
	if g := load[Guests](s.guestsPath(dir)); g != nil {
		return *g
	}
	return nil
}

// PutGuests needs the host lock.
func (s Store) PutGuests(dir lease.Dir, g Guests) error {
	return s.write(s.guestsPath(dir), config.Marshal(g))
}
