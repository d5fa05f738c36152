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

// The agent writes the node's ID, and what it has seen of the variables, outside any transaction.

func (f Files) nodeIDPath() string { return filepath.Join(f.ClusterDir(), "node-id") }

// KnownNodeID returns the ID by which other nodes know this one, or "".
func (f Files) KnownNodeID() string {
	text, _ := files.ReadRaw(f.nodeIDPath())
	return string(bytes.TrimSpace(text))
}

// newNodeID keeps the agent's goroutines, one for each network, from each making an ID of their own.
var newNodeID sync.Mutex

// NodeID returns the node's ID, and stores one if there is none.
func (f Files) NodeID() (string, error) {
	newNodeID.Lock()
	defer newNodeID.Unlock()
	// A membership comes first, since damage to its file shows, and damage to the ID's does not.
	memberships, _ := f.Memberships() // any that can be read will do
	if len(memberships) > 0 {
		id := memberships[0].Self.ID
		_ = f.writeNodeID(id) // A full disk must not keep the node out, and PutNodeID is tried later.
		return id, nil
	}
	id := cmp.Or(f.KnownNodeID(), model.NewTag())
	return id, f.writeNodeID(id)
}

// PutNodeID stores the node's ID, unless its file has that already.
func (f Files) PutNodeID(id string) error {
	newNodeID.Lock()
	defer newNodeID.Unlock()
	return f.writeNodeID(id)
}

func (f Files) writeNodeID(id string) error {
	return ledger.WriteDurable(f.nodeIDPath(), []byte(id+"\n"))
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

// TakenPolicy identifies the version of the policy's variable that the node has last taken.
type TakenPolicy struct {
	Path    string `json:"path"`
	Index   uint64 `json:"index"`
	Written int64  `json:"written"`
}

func (f Files) takenPolicyPath(network string) string {
	return filepath.Join(f.MeshDir(network), "policy-variable.json")
}

// TakenPolicy returns the zero value if none has been stored, or if it cannot be read.
func (f Files) TakenPolicy(network string) (taken TakenPolicy) {
	found, _ := readDurable(f.takenPolicyPath(network), &taken, func() error { return nil })
	if !found {
		return TakenPolicy{}
	}
	return taken
}

// PutTakenPolicy needs no lock, since only the agent calls it.
func (f Files) PutTakenPolicy(network string, taken TakenPolicy) error {
	return ledger.WriteDurable(f.takenPolicyPath(network), config.Marshal(taken))
}
