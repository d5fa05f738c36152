package nomad

import (
	"os"
	"testing"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

// The first ADDs on a host create the bridge and the shared chains (nomad#6618).
func TestTwentyAtOnce(t *testing.T) {
	inBothModes(t, []lab.Firewall{lab.IPTablesNFT}, func(n *node, m mode) {
		n.start()
		n.burst("plain", m)

		// The very first ADD fails in its last delegate, after that has done its
		// work. Nomad retries with no DEL, and the leftovers would fail every retry.
		n.reboot()
		const marker = "/run/lab/injected"
		n.Shadow("portmap", `if [ "$CNI_COMMAND" = ADD ] && mkdir `+marker+` 2>/dev/null; then real >/dev/null; fail injected; fi; real`)
		n.burst("injected", m)
		if _, err := os.Stat(marker); err != nil {
			n.T.Errorf("no failure was injected: %v", err)
		}
	})
}

func (n *node) burst(id string, m mode) {
	n.T.Helper()
	agent.AwaitGone(n.Host, `^link nomad|CNI-|NOMAD-`)
	allocs := n.run(renamed(n.job("web", m, "count = 20"), id))
	n.serves(allocs...)
	addresses := map[string]bool{}
	for _, alloc := range allocs {
		n.answers(alloc, n.LAN)
		addresses[alloc.NetworkStatus.Address] = true
	}
	equal(n, "distinct addresses", len(addresses), 20)
	n.clean()
}
