package cluster

import (
	"bytes"
	"cmp"
	"encoding/json"
	"net/netip"
	"path/filepath"
	"sync"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
)

// The agent writes the node's ID and the indexes that it has seen outside any transaction.

func (f Files) nodeIDPath() string { return filepath.Join(f.ClusterDir(), "node-id") }

// KnownNodeID returns the ID by which other nodes know this one, or "".
func (f Files) KnownNodeID() string {
	text, _ := files.ReadRaw(f.nodeIDPath())
	return string(bytes.TrimSpace(text))
}

// newNodeID keeps the agent's goroutines, one for each network, from each making an ID of their own.
var newNodeID sync.Mutex

// NodeID returns the node's ID, and stores one if there is none. If only the ID's file is lost, it
// takes the ID from a membership.
func (f Files) NodeID() (string, error) {
	newNodeID.Lock()
	defer newNodeID.Unlock()
	id := f.KnownNodeID()
	if id != "" {
		return id, nil
	}
	memberships, _ := f.Memberships() // any that can be read will do
	if len(memberships) > 0 {
		id = memberships[0].Self.ID
	}
	id = cmp.Or(id, model.NewTag())
	if err := ledger.WriteDurable(f.nodeIDPath(), []byte(id+"\n")); err != nil {
		return "", err
	}
	return id, nil
}

func (f Files) seenPath(network string) string {
	return filepath.Join(f.MeshDir(network), "seen.json")
}

// Seen returns an index of each peer's variable, by the peer's first subnet. The stored peer and its
// list are at least as new as that index. This is only a cache, so it is nil if it cannot be read.
func (f Files) Seen(network string) map[netip.Prefix]uint64 {
	data, err := files.ReadRaw(f.seenPath(network))
	if err != nil {
		return nil
	}
	var seen map[netip.Prefix]uint64
	if err := json.Unmarshal(data, &seen); err != nil {
		return nil
	}
	return seen
}

// PutSeen replaces the indexes. It needs no lock, since only the agent calls it.
func (f Files) PutSeen(network string, seen map[netip.Prefix]uint64) error {
	return cnierr.IO.Wrap(unsynced.Write(f.seenPath(network), config.Marshal(seen)))
}
