// Package nomad tests the built binary under real Nomad agents, with the job
// files that docs/nomad.md shows. NOMAD_BIN names the release to run.
package nomad

import (
	"testing"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

// mode is a job's network mode.
type mode string

const (
	// apps is the network of conflist/bridge.conflist.
	apps mode = "cni/apps"
	// bridge is Nomad's built-in network, which is ours only in drop-in mode.
	bridge mode = "bridge"
)

// onHost runs body in a sandbox that has a LAN and a server, but no client yet.
func onHost(t *testing.T, body func(n *node)) {
	t.Helper()
	if agent.Isolate(t) {
		body(newNode(t))
	}
}

// inBothModes runs body on a host of its own for each way to reach the plugin,
// on each of the firewalls.
func inBothModes(t *testing.T, firewalls []lab.Firewall, body func(n *node, m mode)) {
	t.Helper()
	agent.Need(t)
	t.Parallel()
	for _, firewall := range lab.Sample(t, firewalls) {
		t.Run("cni/"+string(firewall), func(t *testing.T) {
			onHost(t, func(n *node) {
				n.Firewall = firewall
				n.addNetwork(n.Shipped("bridge"))
				body(n, apps)
			})
		})
		t.Run("drop-in/"+string(firewall), func(t *testing.T) {
			onHost(t, func(n *node) {
				if n.Firewall = firewall; firewall == lab.NFTables {
					n.Write(dropInSettings, `{"backend": "nftables"}`, 0o644)
				}
				n.config.CNIPath = n.installDropIn()
				body(n, bridge)
			})
		})
	}
}

func equal[T comparable](n *node, what string, got, want T) {
	n.T.Helper()
	if got != want {
		n.T.Errorf("%s: got %v, want %v", what, got, want)
	}
}
