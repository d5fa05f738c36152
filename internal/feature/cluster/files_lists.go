package cluster

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
)

// The peers' lists of containers change with every allocation in the cluster. They are written under the
// host lock, and forced to the disk only afterwards, so that no ADD waits for that.

type listV1 struct {
	Version int `json:"version"`
	topology.PeerContainers
}

func (f Files) listsDir(network string) string {
	return filepath.Join(f.MeshDir(network), "remote")
}

// listFileName depends on the node's ID too, so that the next holder of a subnet does not inherit a list.
func listFileName(node string, subnets []netip.Prefix) string {
	return ledger.HashedName(fmt.Sprint(subnets, node)) + ".json"
}

func (f Files) listPath(p topology.PeerContainers) string {
	return filepath.Join(f.listsDir(p.Network), listFileName(p.Node, p.Subnets))
}

// ListOf returns the stored list of a peer, or nil. The caller must not change it.
func (f Files) ListOf(network string, peer topology.Node) (*topology.PeerContainers, error) {
	path := filepath.Join(f.listsDir(network), listFileName(peer.ID, peer.Subnets))
	return cachedLists.get(path, func() (*topology.PeerContainers, error) {
		var v listV1
		found, err := readDurable(path, &v, func() error {
			if v.Network != network || !v.IsOf(peer) {
				return fmt.Errorf("it is the list of node %.64q", v.Node)
			}
			return cmp.Or(checkVersion(v.Version), v.Check())
		})
		if !found {
			return nil, err
		}
		return &v.PeerContainers, nil
	})
}

// PutList replaces a peer's list. The caller holds the host lock, and calls SyncLists once it has released that.
func (f Files) PutList(p topology.PeerContainers) error {
	if err := ledger.MakeDurableDir(f.listsDir(p.Network)); err != nil {
		return cnierr.IO.Wrap(err)
	}
	path := f.listPath(p)
	if err := unsynced.Write(path, config.Marshal(listV1{formatVersion, p})); err != nil {
		return cnierr.IO.Wrap(err)
	}
	cachedLists.noteWritten(path, &p)
	return nil
}

// SyncLists makes the lists outlast a power cut.
func (f Files) SyncLists(lists []topology.PeerContainers) error {
	paths := make([]string, len(lists))
	for i, p := range lists {
		paths[i] = f.listPath(p)
	}
	return ledger.SyncFiles(paths...)
}

// PruneLists deletes the lists of all nodes but those of these that have one. It needs the host lock.
func (f Files) PruneLists(network string, keep []topology.Node) error {
	names, err := files.Names(f.listsDir(network))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	kept := make(map[string]bool, len(keep))
	for _, peer := range keep {
		kept[listFileName(peer.ID, peer.Subnets)] = peer.HasList()
	}
	for _, name := range names {
		if !kept[name] {
			path := filepath.Join(f.listsDir(network), name)
			cachedLists.forget(path)
			err = errors.Join(err, os.Remove(path))
		}
	}
	return cnierr.IO.Wrap(err)
}
