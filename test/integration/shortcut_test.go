package integration

import (
	"testing"

	"nomad-bridge-cni/test/lab"
)

// The fast path fails safe, so only its log shows whether it was taken.
func TestQuietHostNeedsNoFullComparison(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		apps := h.Network("apps", dualStack, lab.DebugKeys)
		a, b := h.Container("a", 8000), h.Container("b", 8001, 8002)
		h.ComparesEverything("the first ADD", func() { apps.Add(a) })
		before := h.Snapshot()
		h.TakesFastPath("the next ADD", func() { apps.Add(b) })
		answers(h, 8002, b)
		h.TakesFastPath("its DEL", func() { apps.Del(b) })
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
