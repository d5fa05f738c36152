package cluster

import (
	"errors"
	"io/fs"
	"path/filepath"
	"strings"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model/cnierr"
)

// The file has these around the publication's lines, so that a reader notices if it has been cut short.
const publicationStart, publicationEnd = "version 1", "\nend\n"

func (f Files) publicationPath(network string) string {
	return filepath.Join(f.MeshDir(network), "published")
}

// Publication returns what the other nodes may have been told of this one's containers. That is
// nothing if there is no file, and anything if the file cannot be used.
func (f Files) Publication(network string) topology.Publication {
	data, err := files.ReadRaw(f.publicationPath(network))
	if errors.Is(err, fs.ErrNotExist) {
		return ""
	}
	text, hasStart := strings.CutPrefix(string(data), publicationStart)
	text, hasEnd := strings.CutSuffix(text, publicationEnd)
	if !hasStart || !hasEnd {
		return topology.AnyPublication
	}
	return topology.Publication(text)
}

// PutPublication replaces the publication, and fails if the node is no member. The caller holds the
// host lock, and calls SyncPublication once it has released that.
func (f Files) PutPublication(network string, p topology.Publication) error {
	return cnierr.IO.Wrap(unsynced.Write(f.publicationPath(network), []byte(publicationStart+p+publicationEnd)))
}

// SyncPublication makes the publication outlast a power cut.
func (f Files) SyncPublication(network string) error {
	return ledger.SyncFiles(f.publicationPath(network))
}
