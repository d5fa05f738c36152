package cluster

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"nomad-bridge-cni/internal/feature/cluster/overlay"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
)

// Files are the feature's files in the ledger. They are on disk, so that a node can start containers
// after a reboot with neither its agent nor the servers. docs/records.md describes them.
type Files struct{ dir string }

// FilesIn returns the feature's files in a ledger.
func FilesIn(store ledger.Store) Files { return Files{filepath.Join(store.DurableDir(), "cluster")} }

const formatVersion = 1

// unsynced replaces a file atomically, and leaves it to its caller to force that to the disk.
var unsynced = files.Locked{Suffix: ".tmp"}

const membershipFile, peersFile = "membership.json", "peers.json"

type membershipV1 struct {
	Version int `json:"version"`
	topology.Membership
}

type peersV1 struct {
	Version int             `json:"version"`
	Peers   []topology.Node `json:"peers"`
}

// ClusterDir returns the directory of what the node knows of all cluster networks.
func (f Files) ClusterDir() string { return f.dir }

// MeshDir returns the directory of one cluster network. All of it goes with the membership.
func (f Files) MeshDir(network string) string {
	return filepath.Join(f.ClusterDir(), "networks", network)
}

// Keys returns the node's private keys. Each is in its network's directory, and goes with that.
func (f Files) Keys() overlay.Keys { return overlay.Keys{Dir: f.MeshDir("")} }

// Membership returns the node's membership of a network, or nil before its first claim. The error
// for a file that cannot be used wraps ledger.ErrDamaged.
func (f Files) Membership(network string) (*topology.Membership, error) {
	var v membershipV1
	found, err := readDurable(filepath.Join(f.MeshDir(network), membershipFile), &v, func() error {
		if v.Network != network {
			return fmt.Errorf("it is that of network %q", v.Network)
		}
		return cmp.Or(checkVersion(v.Version), v.CheckNode(v.Self))
	})
	if !found {
		return nil, err
	}
	return &v.Membership, nil
}

// MeshNames returns the cluster networks that have a directory, in order. joined is false if the
// host has been no node since DeleteMeshes.
func (f Files) MeshNames() (names []string, joined bool, err error) {
	names, err = files.Names(f.MeshDir(""))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, false, nil
	}
	slices.Sort(names)
	return names, true, cnierr.IO.Wrap(err)
}

// Memberships returns those that can be read, in the order of their networks' names, and what is
// wrong with the others.
func (f Files) Memberships() (all []topology.Membership, err error) {
	names, _, err := f.MeshNames()
	for _, name := range names {
		m, readErr := f.Membership(name)
		err = errors.Join(err, readErr)
		if m != nil {
			all = append(all, *m)
		}
	}
	return all, err
}

// Peers returns the other nodes of a cluster network, in the order of their first subnets. Every
// membership has that file, so it is an error if there is none. The caller must not change them.
func (f Files) Peers(network string) ([]topology.Node, error) {
	path := filepath.Join(f.MeshDir(network), peersFile)
	return cachedPeers.get(path, func() ([]topology.Node, error) {
		var v peersV1
		found, err := readDurable(path, &v, func() error { return checkVersion(v.Version) })
		if !found {
			return nil, cmp.Or(err, damagedFile(path, fs.ErrNotExist))
		}
		return v.Peers, nil
	})
}

// PutMesh stores a membership and its peers, or deletes the mesh if the node has no subnet in it.
// It needs the host lock.
func (f Files) PutMesh(m topology.Mesh) error {
	if len(m.Self.Subnets) == 0 {
		return f.DeleteMesh(m.Network)
	}
	dir := f.MeshDir(m.Network)
	// Release 1.1.0 kept this file, which nothing reads any more.
	if err := os.RemoveAll(filepath.Join(dir, "published")); err != nil {
		return cnierr.IO.Wrap(err)
	}

	// The peers are written first, so that whoever finds the membership also finds them.
	peersPath := filepath.Join(dir, peersFile)
	if err := ledger.WriteDurable(peersPath, config.Marshal(peersV1{formatVersion, m.Peers})); err != nil {
		return err
	}
	cachedPeers.noteWritten(peersPath, slices.Clone(m.Peers))
	return ledger.WriteDurable(filepath.Join(dir, membershipFile), config.Marshal(membershipV1{formatVersion, m.Membership}))
}

// DeleteMesh deletes all files of a network. It needs the host lock.
func (f Files) DeleteMesh(network string) error {
	dir := f.MeshDir(network)
	cachedPeers.forget(filepath.Join(dir, peersFile))
	cachedLists.forget(f.listsDir(network))
	err := os.Remove(filepath.Join(dir, membershipFile))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return cnierr.IO.Wrap(err)
	}
	if err == nil {
		// A power cut must not bring back a subnet that another node may have by then.
		if err := ledger.SyncPath(dir); err != nil {
			return cnierr.IO.Wrap(err)
		}
	}
	return cnierr.IO.Wrap(os.RemoveAll(dir))
}

// DeleteMeshes deletes the files of all networks, and leaves only the node's ID. It needs the host lock.
func (f Files) DeleteMeshes() error {
	names, joined, err := f.MeshNames()
	for _, name := range names {
		err = errors.Join(err, f.DeleteMesh(name))
	}
	if err != nil || !joined {
		return err
	}
	return cnierr.IO.Wrap(os.Remove(f.MeshDir("")))
}

func checkVersion(found int) error {
	if found != formatVersion {
		return fmt.Errorf("format version %d, and this release reads %d", found, formatVersion)
	}
	return nil
}

// readDurable decodes a file into v, and then calls check. It reports whether the file exists and is sound.
func readDurable[T any](path string, v *T, check func() error) (found bool, err error) {
	data, err := files.ReadRaw(path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	} else if err != nil {
		return false, cnierr.IO.Wrap(err)
	}
	err = json.Unmarshal(data, v)
	if err == nil {
		err = check()
	}
	if err != nil {
		return false, damagedFile(path, err)
	}
	return true, nil
}

func damagedFile(path string, cause error) error {
	return cnierr.IO.Errorf("%s: %w: %w; restart nomad-bridge-agent, which writes it anew", path, ledger.ErrDamaged, cause)
}
