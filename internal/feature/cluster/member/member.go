package member

import (
	"sync/atomic"
	"time"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/cluster/registry"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// member is this node in one cluster network. It belongs to one goroutine: loop.go has what wakes it, and
// step.go what it then does.
//
// It keeps three things in line: what the servers have (directory), what the node has written there (own),
// and what the ledger and the kernel have (mesh).
type member struct {
	duty.Agent
	config conflist.Configured
	// id is this node's.
	id string

	// client is nil until a step has connected.
	client *nomad.Client
	// inForce are the cluster's settings, and directory its nodes. Both are nil until the servers have answered.
	inForce   *registry.Settings
	directory *registry.Directory
	agreement agreement

	// own is this node's record. It is made from link and local.
	own ownRecord
	// link is the node's side of the underlay, or nil if it must be looked at again.
	link  *underlay
	local localWorkload

	// mesh is as the ledger has it. It has no Self.Subnets while the node holds none.
	mesh topology.Mesh
	// applied means that the kernel has the mesh too.
	applied bool
	// peersVersion is the directory's NodesVersion from which the mesh's peers were made.
	peersVersion uint64
	// peerCount is their number, for the goroutines that listen to the servers.
	peerCount atomic.Int64

	// calls are the plugin's whose callers are connected, newest first. lastCallAt is when the latest began.
	calls      []*call
	lastCallAt time.Time

	// These are for what the nodes do for each other.
	asking        asking
	confirming    confirming
	nextWriteBack writeBackRound
	departures    *departures
	// clientID is that of this machine's Nomad client as the servers know it, or "". It is nil until they have been asked.
	clientID *string

	faults faults
	// status is what has last been reported, or nil.
	status *cluster.Status
	// policyLookedAt means that the policy's variable has been read, or has failed to be.
	policyLookedAt bool

	// stepAgain means that this step has stored something that changes what the node must write.
	stepAgain bool
	// rewatch means that the queries under way may never end: their connections may be dead, or they
	// may wait for an index that the servers no longer have.
	rewatch bool
	// retry spaces out the steps that fail.
	retry nomad.Retry
	// resyncAt is when to compare the settings and list every node again.
	resyncAt time.Time
	// recheckAt is when to read the faulty variables again.
	recheckAt time.Time
	// verifyAt is when to read the ledger's files again.
	verifyAt time.Time
	// seenSavedAt is when saveSeen last wrote, and seenIsOutdated says that the ledger has changed since.
	seenSavedAt    time.Time
	seenIsOutdated bool
}

// settings returns the network's "cluster" key.
func (m *member) settings() *cluster.Settings { return cluster.SettingsOf(m.config.Network) }

func (m *member) disconnect() {
	if m.client != nil {
		m.client.Close()
		m.client = nil
	}
}
