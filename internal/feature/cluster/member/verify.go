package member

import (
	"os"
	"reflect"
	"slices"
	"time"

	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/cluster/topology"
)

// The kernel is built from the ledger's files, so a file that is lost or damaged closes the way to some
// peers at the next comparison. Nothing tells of that, so the member reads its files now and then.

// verifyPause returns the time between two such readings. It grows with their number.
func verifyPause(peers int) time.Duration {
	return 3*time.Second + time.Duration(peers)*10*time.Millisecond
}

// verifyFiles has this step write anew whatever the ledger has lost. That needs no server.
func (m *member) verifyFiles() {
	m.verifyAt = time.Now().Add(verifyPause(len(m.mesh.Peers)))
	if m.mesh.Self.Subnets == nil {
		return
	}
	files := cluster.FilesIn(m.Store)
	if m.own.subnets != nil { // A machine that is a copy has none, and is meant to lose its ID.
		warn(m.Log, "cannot store the node's ID", files.PutNodeID(m.id))
	}
	m.verifyOwnFiles(files)
	if m.directory == nil || !m.applied || m.filesAreWhole(files) {
		return
	}
	m.Log.Warn("files of the cluster network are lost or damaged, and are written anew")
	m.applied = false
	m.directory.OfferAllLists()
}

// verifyOwnFiles does the same for the files that no transaction writes.
func (m *member) verifyOwnFiles(files cluster.Files) {
	if status, _ := cluster.ReadStatus(m.config.Name); status == nil {
		m.status = nil
	}
	if m.own.node.Lists && m.own.progress == settled && files.Introduced(m.config.Name) == nil {
		m.own.progress = caughtUp
	}

	tookPolicy := m.policyLookedAt && m.faults.policy == nil
	if !tookPolicy {
		return
	}
	_, err := os.Stat(m.settings().PolicyFile)
	if err != nil || files.TakenPolicy(m.config.Name).Path == "" {
		m.rewatch = true // A new watch takes the policy's variable again.
	}
}

func (m *member) filesAreWhole(files cluster.Files) bool {
	stored, err := storedMesh(m.Store, m.config.Name)
	if err != nil || stored == nil {
		return false
	}
	samePeer := func(a, b topology.Node) bool { return reflect.DeepEqual(a, b) }
	sameMesh := reflect.DeepEqual(stored.Membership, m.mesh.Membership) && slices.EqualFunc(stored.Peers, m.mesh.Peers, samePeer)
	if !sameMesh {
		return false
	}
	for _, peer := range m.mesh.Peers {
		if !peer.HasList() {
			continue
		}
		if list, _ := files.ListOf(m.config.Name, peer); list == nil {
			return false
		}
	}
	return true
}
