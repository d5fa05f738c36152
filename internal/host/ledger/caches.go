package ledger

import (
	"net/netip"
	"path/filepath"
	"time"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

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

func (s Store) unrecordedPath(leaseDir string) string {
	return s.path(unrecorded, HashedName(leaseDir))
}

// UnrecordedLeases returns the cache for a lease directory. It is nil if the directory has not been
// looked at since boot.
func (s Store) UnrecordedLeases(leaseDir string) UnrecordedLeases {
	return loadOrZero[UnrecordedLeases](s.unrecordedPath(leaseDir))
}

// UnrecordedLock returns the path of the lock that PutUnrecordedLeases needs.
func (s Store) UnrecordedLock(leaseDir string) string {
	return filepath.Join(s.dir(unrecorded), HashedName(leaseDir)+".lock")
}

// PutUnrecordedLeases replaces the cache for a lease directory.
func (s Store) PutUnrecordedLeases(leaseDir string, leases UnrecordedLeases) error {
	return s.Write(s.unrecordedPath(leaseDir), config.Marshal(leases))
}

// FirewalldCache spares a call from asking firewalld. It says that firewalld held this Zoning when
// its nftables table had the number Instance, which changes with each reload.
type FirewalldCache struct {
	Instance uint64       `json:"instance"`
	Zoning   model.Zoning `json:"zoning"`
	// RetryAt is set if firewalld has failed to take the Zoning. It is the time from boot before which
	// an ADD or DEL does not wait for it again.
	RetryAt time.Duration `json:"retryAt,omitempty"`
}

func (s Store) firewalldPath() string { return filepath.Join(s.Dir, "firewalld.json") }

// FirewalldCache returns the cache, or the zero value if there is none.
func (s Store) FirewalldCache() FirewalldCache { return loadOrZero[FirewalldCache](s.firewalldPath()) }

// PutFirewalldCache replaces the cache. It needs the firewalld lock.
func (s Store) PutFirewalldCache(cache FirewalldCache) error {
	return s.Write(s.firewalldPath(), config.Marshal(cache))
}

func (s Store) checkedPath() string { return filepath.Join(s.Dir, "checked.json") }

// Checked returns when the last CHECK began a repair that left the host in order, as Now tells the time, or 0.
func (s Store) Checked() time.Duration { return loadOrZero[time.Duration](s.checkedPath()) }

// PutChecked replaces that time. It needs the CheckLock.
func (s Store) PutChecked(began time.Duration) error {
	return s.Write(s.checkedPath(), config.Marshal(began))
}
