package integration

import (
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
)

func TestGC(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		n, stock := h.Wrap(shape(h, "nomad-bridge-copy")), h.Conflist(shape(h, "nomad-bridge-copy"))
		other := h.Network("other")
		h.Baseline(stock, n)
		bystander := other.Add(h.Container("bystander", 8009))
		clean := h.Snapshot()
		gc := func() *lab.Call { return n.Call("GC", nil).Set("cniVersion", `"1.1.0"`) }

		kept, unlisted := n.Add(h.Container("kept", 8000)), n.Add(h.Container("unlisted", 8001))
		stockKept, stockUnlisted := stock.Add(h.Container("stock-kept", 8002)), stock.Add(h.Container("stock-unlisted", 8003))
		unlisted.Unmount()
		stockUnlisted.Unmount()
		living := h.Snapshot()
		n.Add(h.Container("dead", 8004)).Die()
		stock.Add(h.Container("stock-dead", 8005)).Die()
		h.Write(leases+"appnet/10.201.9.9", "", 0o600)
		gc().Must()
		gc().Set("cni.dev/valid-attachments", "null").Must()
		h.Unchanged(living)

		gc().Set("cni.dev/valid-attachments", `[{"containerID": "kept", "ifname": "eth0"}, {"containerID": "stock-kept", "ifname": "eth0"}]`).Must()
		answers(h, 8000, kept)
		answers(h, 8002, stockKept)
		lacks(h, strings.Join(h.Snapshot(), "\n"), "unlisted", unlisted.IP(), stockUnlisted.IP())
		h.Misses(unlisted.IP(), lab.Port)
		h.Misses(stockUnlisted.IP(), lab.Port)

		gc().Set("cni.dev/valid-attachments", "[]").Must()
		h.Unchanged(clean)
		answers(h, 8009, bystander)
	})
}

func TestGCReachesOtherIPAM(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		// host-local under another name stands for an IPAM whose files we do not know.
		h.Sh("cp " + lab.StockDir() + "/host-local " + h.Path[0] + "/other-ipam")
		n := h.Network("apps", delegates(strings.Replace(bridge("br0", "10.1.0.0/24"), "host-local", "other-ipam", 1)))
		c := n.Add(h.Container("kept"))
		h.Write(leases+"apps/10.1.0.99", "gone\r\neth0", 0o600)
		gc := n.Call("GC", nil).Set("cniVersion", `"1.1.0"`)
		gc.Must()
		contains(h, h.Sh("ls "+leases+"apps"), c.IP(), "10.1.0.99")
		gc.Set("cni.dev/valid-attachments", `[{"containerID": "kept", "ifname": "eth0"}]`).Must()
		equal(h, "leases", h.Sh("ls "+leases+"apps | grep ^10"), c.IP()+"\n")
	})
}

func TestUpgradeInPlace(t *testing.T) {
	lab.Each(t, func(h *lab.Host) {
		h.Connect()
		text := shape(h, "dual-stack")
		onNFTables := strings.NewReplacer(`"snat": true`, `"backend": "nftables"`, `"ipMasq": true`, `"ipMasq": true, "ipMasqBackend": "nftables"`).Replace(text)
		n := h.Wrap(text)
		stock, stockNFT := h.Conflist(text), h.Conflist(onNFTables)
		for _, s := range []*lab.Network{stock, stockNFT} {
			c := s.Add(h.Container("first", 9))
			s.Del(c) // leaves stock's own shared chains
			c.Die()
		}
		clean := h.Baseline(n)

		checked := stock.Add(h.Container("checked", 8080))
		n.Check(checked)
		answers(h, 8080, checked)
		flush(h)
		n.Check(checked)
		answers(h, 8080, checked)
		checked.Reaches(lab.FarV6, lab.Port, "far")
		n.Del(checked)
		for _, s := range []*lab.Network{stock, stockNFT} {
			s.Del(s.Add(checked))
		}
		h.Unchanged(clean)

		for _, s := range []*lab.Network{stock, stockNFT} {
			for _, remove := range []func(c *lab.Container){
				func(c *lab.Container) { n.Del(c); bare(h, c); c.Die() },
				func(c *lab.Container) { n.Check(c); n.Del(c); c.Die() },
				func(c *lab.Container) { c.Die(); n.Call("DEL", c).Set("runtimeConfig", "{}").Must() },
				func(c *lab.Container) { c.Unmount(); n.Call("DEL", c).Must() },
			} {
				remove(s.Add(h.Container("theirs", 8080)))
				h.Unchanged(clean)
			}
		}
	})
}
