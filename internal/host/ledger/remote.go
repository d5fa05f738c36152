package ledger

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strings"

	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
)

// The files here change with every allocation in the cluster. They are written under the
// host lock, and forced to the disk only afterwards, so that no ADD waits for that.

type remoteV1 struct {
	Version int `json:"version"`
	model.PeerContainers
}

func (s Store) remoteDir(network string) string { return filepath.Join(s.MeshDir(network), "remote") }

// remoteName differs for each holder of each subnet, so that none inherits a list.
func remoteName(node string, subnets []netip.Prefix) string {
	return cacheName(fmt.Sprint(subnets, node)) + ".json"
}

func (s Store) remotePath(p model.PeerContainers) string {
	return filepath.Join(s.remoteDir(p.Network), remoteName(p.Node, p.Subnets))
}

// Remote returns the stored list that p would replace, or nil.
func (s Store) Remote(p model.PeerContainers) (*model.PeerContainers, error) {
	var v remoteV1
	if found, err := readDurable(s.remotePath(p), &v, func() error { return cmp.Or(checkVersion(v.Version), v.Check()) }); !found {
		return nil, err
	}
	return &v.PeerContainers, nil
}

// Remotes returns the lists of a network's peers that can be read, and what is wrong with the others.
func (s Store) Remotes(m model.Mesh) (all []model.PeerContainers, err error) {
	for _, peer := range m.Peers {
		p, readErr := s.Remote(model.PeerContainers{Network: m.Network, Node: peer.ID, Subnets: peer.Subnets})
		if err = errors.Join(err, readErr); p != nil {
			all = append(all, *p)
		}
	}
	return all, err
}

// PutRemote needs the host lock, and then SyncRemotes.
func (s Store) PutRemote(p model.PeerContainers) error {
	err := makeDurableDir(s.remoteDir(p.Network))
	if err == nil {
		err = writer.Write(s.remotePath(p), config.Marshal(remoteV1{version, p}))
	}
	return cnierr.IO.Wrap(err)
}

// SyncRemotes makes the lists outlast a power cut.
func (s Store) SyncRemotes(lists []model.PeerContainers) error {
	paths := make([]string, len(lists))
	for i, p := range lists {
		paths[i] = s.remotePath(p)
	}
	return syncFiles(paths...)
}

// PruneRemotes deletes the lists of all nodes but these. It needs the host lock.
func (s Store) PruneRemotes(network string, keep []model.Node) error {
	names, err := files.Names(s.remoteDir(network))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	kept := make(map[string]bool, len(keep))
	for _, peer := range keep {
		kept[remoteName(peer.ID, peer.Subnets)] = true
	}
	for _, name := range names {
		if !kept[name] {
			err = errors.Join(err, os.Remove(filepath.Join(s.remoteDir(network), name)))
		}
	}
	return cnierr.IO.Wrap(err)
}

// A publication's file has these around its lines, so that one cut short is seen to be.
const publicationStart, publicationEnd = "version 1", "\nend\n"

func (s Store) publicationPath(network string) string {
	return filepath.Join(s.MeshDir(network), "published")
}

// Publication returns what the other nodes may have been told of this one's containers.
func (s Store) Publication(network string) model.Publication {
	data, err := files.ReadRaw(s.publicationPath(network))
	text, started := strings.CutPrefix(string(data), publicationStart)
	if text, ended := strings.CutSuffix(text, publicationEnd); (started && ended) || errors.Is(err, fs.ErrNotExist) {
		return model.Publication(text)
	}
	return model.AnyPublication
}

// PutPublication needs the host lock, and then SyncPublication. It fails if the node is no member.
func (s Store) PutPublication(network string, p model.Publication) error {
	return cnierr.IO.Wrap(writer.Write(s.publicationPath(network), []byte(publicationStart+p+publicationEnd)))
}

// SyncPublication makes it outlast a power cut.
func (s Store) SyncPublication(network string) error { return syncFiles(s.publicationPath(network)) }

// syncFiles passes over a file that is gone.
func syncFiles(paths ...string) error {
	dirs := map[string]bool{}
	for _, path := range paths {
		if err := syncPath(path); err == nil {
			dirs[filepath.Dir(path)] = true
		} else if !errors.Is(err, fs.ErrNotExist) {
			return cnierr.IO.Wrap(err)
		}
	}
	for dir := range dirs {
		if err := syncPath(dir); err != nil {
			return cnierr.IO.Wrap(err)
		}
	}
	return nil
}
