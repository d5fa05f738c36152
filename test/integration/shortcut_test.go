package integration

import (
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
)

// The short cut fails safe, so only its log shows whether it was taken.
func TestQuietHostNeedsNoFullComparison(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		apps := h.Network("apps", dualStack, `"logLevel": "debug", "logFile": "/run/debug.log"`)
		comparisons := func() int { return strings.Count(h.Sh("cat /run/debug.log"), "comparing everything") }
		a := apps.Add(h.Container("a", 8000))
		first, before := comparisons(), h.Snapshot()
		if first == 0 {
			h.T.Fatal("the first ADD logged no comparison")
		}
		b := apps.Add(h.Container("b", 8001, 8002))
		answers(h, 8002, b)
		apps.Del(b)
		equal(h, "full comparisons", comparisons(), first)
		h.Unchanged(before)
		answers(h, 8000, a)
	})
}

func TestFlushDuringAnAddIsMendedByIt(t *testing.T) {
	lab.Each(t, func(h *lab.Host) {
		apps := h.Network("apps")
		a := apps.Add(h.Container("a", 8000))
		before := h.Snapshot()
		// The last delegate to run differs by backend.
		last, flush := "portmap", "iptables -t nat -F CNI-HOSTPORT-DNAT"
		if h.Firewall == lab.NFTables {
			last, flush = "bridge", "nft flush map inet nomad_cni ports4"
		}
		for _, script := range []string{flush + "; real", "real; " + flush} {
			b, restore := h.Container("b", 8001), h.Shadow(last, script)
			apps.Add(b)
			restore()
			answers(h, 8000, a)
			answers(h, 8001, b)
			apps.Del(b)
			b.Die()
			h.Unchanged(before)
		}
	})
}
