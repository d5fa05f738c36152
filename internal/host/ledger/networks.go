package ledger

import (
	"crypto/sha256"
	"encoding/hex"
	"net/netip"
	"path/filepath"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// Network returns the stored network of that name, or nil.
func (s Store) Network(name string) *model.Network {
	v := load[networkV1](s.path(networks, name))
	if v == nil || v.Version != version || v.Name != name {
		return nil
	}
	n := v.model(nil)
	// An older file without segments does not say who may connect. The newest
	// record of the network that has some does.
	if v.Access == nil && len(v.Segments) == 0 {
		records, _, _ := s.All(Ready)
		for _, rec := range records {
			if rec.Network.Name == name && len(rec.Network.Subnets)+len(rec.Subnets) > 0 {
				n.Access = rec.Network.Access
				break
			}
		}
	}
	return &n
}

// Networks returns every stored network, by name.
func (s Store) Networks() ([]model.Network, error) { return loadAll(s, networks, s.Network) }

// PutNetwork stores a network.
func (s Store) PutNetwork(n model.Network) error {
	return s.Write(s.path(networks, n.Name), config.Marshal(networkToV1(n)))
}

// DeleteNetwork deletes a stored network. Records keep their own copies.
func (s Store) DeleteNetwork(name string) error { return s.Remove(s.path(networks, name)) }

// HostLease returns what is stored of a host-side link, or nil.
func (s Store) HostLease(link string) *model.HostLease {
	if v := load[hostLeaseV1](s.path(hostLinks, link)); v != nil && v.Version == version && v.Link.Name == link {
		return &v.HostLease
	}
	return nil
}

// HostLeases returns all of them.
func (s Store) HostLeases() ([]model.HostLease, error) { return loadAll(s, hostLinks, s.HostLease) }

// PutHostLease stores a host-side link.
func (s Store) PutHostLease(l model.HostLease) error {
	return s.Write(s.path(hostLinks, l.Link.Name), config.Marshal(hostLeaseV1{version, l}))
}

// DeleteHostLease deletes what is stored of a host-side link.
func (s Store) DeleteHostLease(link string) error { return s.Remove(s.path(hostLinks, link)) }

func (s Store) ownedPath() string { return filepath.Join(s.Dir, "claims.json") }

// Owned returns nil if none have been stored.
func (s Store) Owned() *model.Owned { return load[model.Owned](s.ownedPath()) }

// UnrecordedLeases is a cache of the leases in a directory that no record accounts
// for, such as those of stock containers or from before a reboot. It spares a scan
// of the namespaces for each.
type UnrecordedLeases map[netip.Addr]UnrecordedLease

// UnrecordedLease is what is known of one such lease.
type UnrecordedLease struct {
	// GoneStamp is the lease's time stamp when its owner was proved gone, or 0.
	GoneStamp int64 `json:"vacantAt,omitempty"`
	// ContainerID is whose the lease was when it was first seen, if that is known.
	ContainerID string `json:"id,omitempty"`
}

// HashedName returns a file name that stands for a text of any length and with any characters.
func HashedName(dir string) string {
	sum := sha256.Sum256([]byte(dir))
	return hex.EncodeToString(sum[:8])
}

// UnrecordedLeases returns nil if the directory has not been looked at since boot.
func (s Store) UnrecordedLeases(dir string) UnrecordedLeases {
	if leases := load[UnrecordedLeases](s.path(unrecorded, HashedName(dir))); leases != nil {
		return *leases
	}
	return nil
}

// UnrecordedLock returns the path of the lock that PutUnrecordedLeases needs.
func (s Store) UnrecordedLock(dir string) string {
	return filepath.Join(s.Dir, string(unrecorded), HashedName(dir)+".lock")
}

// PutUnrecordedLeases replaces the cache.
func (s Store) PutUnrecordedLeases(dir string, leases UnrecordedLeases) error {
	return s.Write(s.path(unrecorded, HashedName(dir)), config.Marshal(leases))
}
