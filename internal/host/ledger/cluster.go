package ledger

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
)

// DefaultDurable is on disk, so that a node can start containers after a reboot with
// neither its agent nor the servers.
const DefaultDurable = "/var/lib/nomad-bridge-cni"

const membershipFile, peersFile = "membership.json", "peers.json"

type membershipV1 struct {
	Version int `json:"version"`
	model.Membership
}

type peersV1 struct {
	Version int          `json:"version"`
	Peers   []model.Node `json:"peers"`
}

// ClusterDir returns the directory of what the node knows of all cluster networks.
func (s Store) ClusterDir() string {
	return filepath.Join(cmp.Or(s.Durable, DefaultDurable), "cluster")
}

// Clustered reports whether the host has been a node of a cluster network since DeleteMeshes.
func (s Store) Clustered() bool {
	_, err := os.Lstat(s.MeshDir(""))
	return !errors.Is(err, fs.ErrNotExist)
}

// MeshDir returns the directory of one cluster network. All of it goes with the membership.
func (s Store) MeshDir(network string) string {
	return filepath.Join(s.ClusterDir(), "networks", network)
}

// Membership returns nil before the node's first claim. The error for a file that cannot be
// used wraps ErrDamaged.
func (s Store) Membership(network string) (*model.Membership, error) {
	var v membershipV1
	found, err := readDurable(filepath.Join(s.MeshDir(network), membershipFile), &v, func() error {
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

// MeshNames returns the cluster networks that have a directory, in order.
func (s Store) MeshNames() ([]string, error) {
	names, err := files.Names(s.MeshDir(""))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	slices.Sort(names)
	return names, cnierr.IO.Wrap(err)
}

// Memberships returns all that can be read, by name, and what is wrong with the others.
func (s Store) Memberships() (all []model.Membership, err error) {
	names, err := s.MeshNames()
	for _, name := range names {
		m, readErr := s.Membership(name)
		if err = errors.Join(err, readErr); m != nil {
			all = append(all, *m)
		}
	}
	return all, err
}

// Peers returns the other nodes of a cluster network, in the order of their first subnets.
func (s Store) Peers(network string) ([]model.Node, error) {
	var v peersV1
	if found, err := readDurable(filepath.Join(s.MeshDir(network), peersFile), &v, func() error { return checkVersion(v.Version) }); !found {
		return nil, err
	}
	return v.Peers, nil
}

// PutMesh needs the host lock. A mesh in which the node has no subnet is deleted.
func (s Store) PutMesh(m model.Mesh) error {
	if len(m.Self.Subnets) == 0 {
		return s.DeleteMesh(m.Network)
	}
	dir := s.MeshDir(m.Network)
	// Whoever finds the membership finds its peers.
	if err := writeDurable(filepath.Join(dir, peersFile), config.Marshal(peersV1{version, m.Peers})); err != nil {
		return err
	}
	return writeDurable(filepath.Join(dir, membershipFile), config.Marshal(membershipV1{version, m.Membership}))
}

// DeleteMesh needs the host lock.
func (s Store) DeleteMesh(network string) error {
	dir := s.MeshDir(network)
	switch err := os.Remove(filepath.Join(dir, membershipFile)); {
	case err == nil:
		// A power cut must not bring back a subnet that another node may have by then.
		if err := syncPath(dir); err != nil {
			return cnierr.IO.Wrap(err)
		}
	case !errors.Is(err, fs.ErrNotExist):
		return cnierr.IO.Wrap(err)
	}
	return cnierr.IO.Wrap(os.RemoveAll(dir))
}

// DeleteMeshes leaves only the node's ID. It needs the host lock.
func (s Store) DeleteMeshes() error {
	names, err := s.MeshNames()
	for _, name := range names {
		err = errors.Join(err, s.DeleteMesh(name))
	}
	if err != nil || !s.Clustered() {
		return err
	}
	return cnierr.IO.Wrap(os.Remove(s.MeshDir("")))
}

func (s Store) nodeIDPath() string { return filepath.Join(s.ClusterDir(), "node-id") }

// KnownNodeID returns the ID by which other nodes know this one, or "".
func (s Store) KnownNodeID() string {
	text, _ := files.ReadRaw(s.nodeIDPath())
	return string(bytes.TrimSpace(text))
}

// newNodeID keeps the agent's networks from each making one.
var newNodeID sync.Mutex

// NodeID is KnownNodeID for the agent, which makes one if need be. If only that file is
// lost, a membership still tells.
func (s Store) NodeID() (string, error) {
	newNodeID.Lock()
	defer newNodeID.Unlock()
	id := s.KnownNodeID()
	if id != "" {
		return id, nil
	}
	if memberships, _ := s.Memberships(); len(memberships) > 0 {
		id = memberships[0].Self.ID
	}
	id = cmp.Or(id, model.NewTag())
	if err := writeDurable(s.nodeIDPath(), []byte(id+"\n")); err != nil {
		return "", err
	}
	return id, nil
}

func (s Store) seenPath(network string) string { return filepath.Join(s.MeshDir(network), "seen.json") }

// Seen is a cache: the index of each peer's variable, by its first subnet, that the
// stored peers and their containers are at least as new as.
func (s Store) Seen(network string) map[netip.Prefix]uint64 {
	return loadOrZero[map[netip.Prefix]uint64](s.seenPath(network))
}

// PutSeen is for the agent alone.
func (s Store) PutSeen(network string, seen map[netip.Prefix]uint64) error {
	return cnierr.IO.Wrap(writer.Write(s.seenPath(network), config.Marshal(seen)))
}

func checkVersion(found int) error {
	if found != version {
		return fmt.Errorf("format version %d, and this release reads %d", found, version)
	}
	return nil
}

// readDurable decodes a file into v, which check then judges.
func readDurable[T any](path string, v *T, check func() error) (found bool, err error) {
	data, err := files.ReadRaw(path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	} else if err != nil {
		return false, cnierr.IO.Wrap(err)
	}
	if err = json.Unmarshal(data, v); err == nil {
		err = check()
	}
	if err != nil {
		return false, cnierr.IO.Errorf("%s: %w: %w; restart nomad-bridge-agent, which writes it anew", path, ErrDamaged, err)
	}
	return true, nil
}

// writeDurable replaces a file so that it outlasts a power cut, unless it has that content
// already. It makes the directory, and needs a lock over the path.
func writeDurable(path string, data []byte) error {
	if old, err := files.ReadRaw(path); err == nil && bytes.Equal(old, data) {
		return nil
	}
	err := makeDurableDir(filepath.Dir(path))
	if err == nil {
		err = files.Locked{Suffix: ".tmp", Sync: true}.Write(path, data)
	}
	if err != nil {
		return cnierr.IO.Errorf("%w; make sure that %s is writable and has free space", err, filepath.Dir(path))
	}
	return nil
}

func makeDurableDir(dir string) error {
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := makeDurableDir(filepath.Dir(dir)); err != nil {
		return err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	return syncPath(filepath.Dir(dir))
}

func syncPath(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}
