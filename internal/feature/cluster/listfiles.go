package cluster

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strings"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
)

// The files here change with every allocation in the cluster. They are written under the
// host lock, and forced to the disk only afterwards, so that no ADD waits for that.

type remoteV1 struct {
	Version int `json:"version"`
	topology.PeerContainers
}

func (f Files) remoteDir(network string) string {
	return filepath.Join(f.MeshDir(network), "remote")
}

// remoteName differs for each holder of each subnet, so that none inherits a list.
func remoteName(node string, subnets []netip.Prefix) string {
	return ledger.HashedName(fmt.Sprint(subnets, node)) + ".json"
}

func (f Files) remotePath(p topology.PeerContainers) string {
	return filepath.Join(f.remoteDir(p.Network), remoteName(p.Node, p.Subnets))
}

// List returns the stored list that p would replace, or nil.
func (f Files) List(p topology.PeerContainers) (*topology.PeerContainers, error) {
	var v remoteV1
	if found, err := readDurable(f.remotePath(p), &v, func() error { return cmp.Or(checkVersion(v.Version), v.Check()) }); !found {
		return nil, err
	}
	return &v.PeerContainers, nil
}

// PutList needs the host lock, and then SyncRemotes.
func (f Files) PutList(p topology.PeerContainers) error {
	err := ledger.MakeDurableDir(f.remoteDir(p.Network))
	if err == nil {
		err = unsynced.Write(f.remotePath(p), config.Marshal(remoteV1{formatVersion, p}))
	}
	return cnierr.IO.Wrap(err)
}

// SyncLists makes the lists outlast a power cut.
func (f Files) SyncLists(lists []topology.PeerContainers) error {
	paths := make([]string, len(lists))
	for i, p := range lists {
		paths[i] = f.remotePath(p)
	}
	return ledger.SyncFiles(paths...)
}

// PruneLists deletes the lists of all nodes but these. It needs the host lock.
func (f Files) PruneLists(network string, keep []topology.Node) error {
	names, err := files.Names(f.remoteDir(network))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	kept := make(map[string]bool, len(keep))
	for _, peer := range keep {
		kept[remoteName(peer.ID, peer.Subnets)] = true
	}
	for _, name := range names {
		if !kept[name] {
			err = errors.Join(err, os.Remove(filepath.Join(f.remoteDir(network), name)))
		}
	}
	return cnierr.IO.Wrap(err)
}

// A publication's file has these around its lines, so that one cut short is seen to be.
const publicationStart, publicationEnd = "version 1", "\nend\n"

func (f Files) publicationPath(network string) string {
	return filepath.Join(f.MeshDir(network), "published")
}

// Publication returns what the other nodes may have been told of this one's containers.
func (f Files) Publication(network string) topology.Publication {
	data, err := files.ReadRaw(f.publicationPath(network))
	text, started := strings.CutPrefix(string(data), publicationStart)
	if text, ended := strings.CutSuffix(text, publicationEnd); (started && ended) || errors.Is(err, fs.ErrNotExist) {
		return topology.Publication(text)
	}
	return topology.AnyPublication
}

// PutPublication needs the host lock, and then SyncPublication. It fails if the node is no member.
func (f Files) PutPublication(network string, p topology.Publication) error {
	return cnierr.IO.Wrap(unsynced.Write(f.publicationPath(network), []byte(publicationStart+p+publicationEnd)))
}

// SyncPublication makes it outlast a power cut.
func (f Files) SyncPublication(network string) error {
	return ledger.SyncFiles(f.publicationPath(network))
}
