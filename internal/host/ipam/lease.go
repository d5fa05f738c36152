package ipam

import (
	"context"
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/lock"
)

// Dir is one network's lease directory.
type Dir string

// Owner is who holds a lease. It is zero for a file that a crash left empty.
type Owner struct {
	ContainerID, IfName string
}

// Is reports whether a lease of o belongs to the attachment other.
func (o Owner) Is(other Owner) bool {
	return o.ContainerID == other.ContainerID && (o.IfName == "" || o.IfName == other.IfName)
}

// IsHost reports whether the lease is that of a host-side link.
func (o Owner) IsHost() bool { return strings.HasPrefix(o.ContainerID, HostOwnerPrefix) }

// Nameless reports whether the lease names no container.
func (o Owner) Nameless() bool { return o == Owner{} || o == UnknownOwner }

// Lease is one lease file.
type Lease struct {
	Addr netip.Addr
	Owner
	// Written is the file's modification time, in nanoseconds.
	Written int64
}

// Leased lists the leased addresses without opening their files.
func (d Dir) Leased() ([]netip.Addr, error) {
	names, err := files.Names(string(d))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	addrs := make([]netip.Addr, 0, len(names))
	for _, name := range names {
		if addr, err := netip.ParseAddr(name); err == nil {
			addrs = append(addrs, addr)
		}
	}
	return addrs, err
}

// Addrs is Leased as a set.
func (d Dir) Addrs() (map[netip.Addr]bool, error) {
	list, err := d.Leased()
	addrs := make(map[netip.Addr]bool, len(list))
	for _, addr := range list {
		addrs[addr] = true
	}
	return addrs, err
}

// Used is false for a directory that is new or was wiped: host-local never removes its lock.
func (d Dir) Used() bool {
	_, err := os.Stat(filepath.Join(string(d), "lock"))
	return err == nil
}

// Read returns the lease of addr, if there is one.
func (d Dir) Read(addr netip.Addr) (Lease, bool) {
	info, statErr := os.Stat(d.path(addr))
	content, err := files.ReadRaw(d.path(addr))
	if err != nil || statErr != nil {
		return Lease{}, false
	}
	id, ifName, _ := strings.Cut(strings.Trim(string(content), " \r\n\x00"), "\r\n")
	return Lease{addr, Owner{id, ifName}, info.ModTime().UnixNano()}, true
}

// List reads the leases of all addresses that skip, if set, does not select.
func (d Dir) List(skip func(netip.Addr) bool) ([]Lease, error) {
	addrs, err := d.Leased()
	var leases []Lease
	for _, addr := range addrs {
		if skip != nil && skip(addr) {
			continue
		}
		if l, ok := d.Read(addr); ok {
			leases = append(leases, l)
		}
	}
	return leases, err
}

// Of returns the leases that owner holds.
func (d Dir) Of(owner Owner) ([]Lease, error) {
	all, err := d.List(nil)
	var held []Lease
	for _, l := range all {
		if l.Is(owner) {
			held = append(held, l)
		}
	}
	return held, err
}

// LastReserved returns where host-local's round robin stands in a range set.
func (d Dir) LastReserved(rangeSet int) netip.Addr {
	text, _ := files.ReadRaw(d.cursor(rangeSet))
	addr, _ := netip.ParseAddr(string(text))
	return addr
}

// Rival returns another network's directory that leases addr, or "". It looks
// beside d, and where host-local and Nomad keep theirs by default.
func (d Dir) Rival(addr netip.Addr) Dir {
	own, _ := os.Stat(string(d))
	for _, parent := range []string{filepath.Dir(string(d)), config.DataDir, config.NomadDataDir} {
		networks, _ := os.ReadDir(parent)
		for _, network := range networks {
			other := Dir(filepath.Join(parent, network.Name()))
			if info, err := os.Stat(string(other)); err == nil && !os.SameFile(info, own) {
				if l, leased := other.Read(addr); leased && l.Owner != UnknownOwner {
					return other
				}
			}
		}
	}
	return ""
}

// Release deletes the leases that are still as they were read.
func (d Dir) Release(ctx context.Context, leases ...Lease) error {
	if len(leases) == 0 {
		return nil
	}
	return d.locked(ctx, func() (err error) {
		for _, l := range leases {
			if now, ok := d.Read(l.Addr); ok && now == l {
				err = errors.Join(err, os.Remove(d.path(l.Addr)))
			}
		}
		return err
	})
}

// UnknownOwner holds an address that is in use by a container of unknown ID.
var UnknownOwner = Owner{ContainerID: "nomad-bridge-cni-unknown"}

// Reserve leases addr to owner unless it has a known owner, and returns who
// holds it then.
func (d Dir) Reserve(ctx context.Context, addr netip.Addr, owner Owner) (holder Owner, err error) {
	if err := d.create(); err != nil {
		return holder, err
	}
	err = d.locked(ctx, func() error {
		if l, _ := d.Read(addr); !l.Nameless() {
			holder = l.Owner
			return nil
		}
		holder = owner
		return os.WriteFile(d.path(addr), owner.content(), 0o600)
	})
	return holder, err
}

// locked holds host-local's own lock, under which it creates and fills a file.
func (d Dir) locked(ctx context.Context, f func() error) error {
	held, err := lock.Acquire(ctx, filepath.Join(string(d), "lock"))
	if err != nil {
		return err
	}
	defer held.Release()
	return f()
}

func (d Dir) path(addr netip.Addr) string { return filepath.Join(string(d), addr.String()) }

// cursor returns the path of the file that has the latest address of a range set.
func (d Dir) cursor(rangeSet int) string {
	return filepath.Join(string(d), "last_reserved_ip."+strconv.Itoa(rangeSet))
}

func (d Dir) create() error { return os.MkdirAll(string(d), 0o755) } //nolint:gosec // host-local's own mode

func (o Owner) content() []byte { return []byte(o.ContainerID + "\r\n" + o.IfName) }
