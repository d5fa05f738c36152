package integration

import (
	"errors"
	"os"
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
)

// The guest's kernel is made into RHEL 10's: iptables-nft without nft_compat.
func TestVMAloneIPTablesWithoutExtensions(t *testing.T) {
	onOneBackend(t, lab.IPTablesNFT, func(h *lab.Host) {
		if os.Getenv("LAB_VM") == "" {
			h.Need("a way to run without nft_compat", errors.New("the machine's modules are not ours to unload"))
		}
		loader := strings.TrimSpace(h.Sh("cat /proc/sys/kernel/modprobe"))
		h.Write("/tmp/modprobe-without-compat", "#!/bin/sh\ncase \"$*\" in *nfnetlink-subsys-11*|*nft-expr-match*|*nft-expr-target*) exit 1;; esac\n"+
			"exec "+loader+" \"$@\"\n", 0o755)
		h.Eventually(func() error { _, err := h.Try("modprobe -r nft_compat"); return err })
		h.Sysctl("kernel/modprobe", "/tmp/modprobe-without-compat")
		defer h.Sysctl("kernel/modprobe", loader)
		h.Sh("iptables -S")
		if _, err := h.Try("iptables -A INPUT -m comment --comment works"); err == nil {
			h.T.Fatal("the kernel still takes extensions")
		}

		h.Connect()
		n := h.Network("apps")
		c := n.Add(h.Container("web", 8080))
		answers(h, 8080, c)
		contains(h, recordOf(h, c), `"backend":"nftables"`)
		equal(h, "repair", operate(h, "repair"), "Nothing to mend.\n")
		healthy(h)
		n.Del(c)

		n = h.Network("apps", `"backend": "iptables"`)
		h.Refused(n.TryAdd(c), codeConfig, "lacks its extensions", "kernel-modules-extra")
		examine(h).has("error", "conflist-invalid", "lacks its extensions")
	})
}

func TestRulesFollowASwitchOfIPTablesVariant(t *testing.T) {
	other := map[lab.Firewall][2]string{lab.IPTablesNFT: {"nft", "legacy"}, lab.IPTablesLegacy: {"legacy", "nft"}}
	lab.On(t, []lab.Firewall{lab.IPTablesNFT, lab.IPTablesLegacy}, func(h *lab.Host) {
		former, current := other[h.Firewall][0], other[h.Firewall][1]
		h.Connect()
		// Each variant's NAT gets to be the first that the kernel asks.
		h.Sh("iptables-" + current + " -t nat -A PREROUTING -m addrtype --dst-type LOCAL")
		inBothFamilies(h, "$ipt -P FORWARD DROP")
		n := h.Network("apps", dualStack, `"backend": "iptables"`)
		gone, dead, stays := n.Add(h.Container("gone", 8080)), n.Add(h.Container("dead", 8081)), n.Add(h.Container("stays", 8082))

		h.UseIPTables(current)
		n.Del(gone)
		dead.Die()
		n.Add(h.Container("heir", 8080, 8081))
		all(h, reach(h.LAN, lab.HostV4, 8080, "heir"), reach(h.LAN, lab.HostV6, 8081, "heir"), reach(h.LAN, lab.HostV4, 8082, "stays"),
			reach(stays.Netns, lab.FarV4, lab.Port, "far"))
		lacks(h, h.Sh("iptables-"+former+"-save; ip6tables-"+former+"-save"), "CNI-DN-", "CNI-HOSTPORT", "NOMAD-CNI-MASQ", "NOMAD-CNI-GUARD", "NOMAD-CNI-LOOPBACK")
		operate(h, "gc")
		equal(h, "repair", operate(h, "repair", "--dry-run"), "Nothing to mend.\n")
	})
}

// vpnRule is one that makes iptables-nft call the table incompatible, as a VPN daemon writes it.
const vpnRule = "ct mark and 0xff0000 == 0x40000 meta mark set ct mark"

func TestDelRemovesPortsFromANATTableThatIPTablesCannotRead(t *testing.T) {
	lab.Parallel(t)
	for name, spoil := range map[string]string{
		"a chain of its own": "nft 'add chain ip nat ts-postrouting; add rule ip nat ts-postrouting " + vpnRule + "'",
		"the shared chain":   "nft 'add rule ip nat CNI-HOSTPORT-DNAT " + vpnRule + "'",
	} {
		t.Run(name, func(t *testing.T) {
			onOneBackend(t, lab.IPTablesNFT, func(h *lab.Host) {
				h.Connect()
				n := h.Network("apps", dualStack)
				gone, stays := n.Add(h.Container("gone", 8080)), n.Add(h.Container("stays", 8081))
				stock := wholeStockChain(h, "stock").Add(h.Container("stock", 8082))
				h.Sh(spoil)
				contains(h, h.Sh("iptables-save 2>&1"), "incompatible")

				n.Check(gone)
				n.Del(gone)
				lacks(h, h.Sh("nft list ruleset 2>&1; ls "+lab.StateDir+"/pending"), "8080", "gone")
				answers(h, 8081, stays)

				// The address of a dead container, whose rules nobody has removed, goes to another.
				stock.Die()
				h.Sh("ip link del stock0; rm -r " + leases + "stock")
				heir := h.Network("heirs", `"bridge": "heirs0"`, `"subnets": ["10.3.0.0/24"]`).Add(h.Container("heir", 8080))
				equal(h, "the heir's address", heir.IP(), stock.IP())
				all(h, reach(h.LAN, lab.HostV4, 8080, "heir"), miss(h.LAN, lab.HostV4, 8082), reach(h.LAN, lab.HostV4, 8081, "stays"))
			})
		})
	}
}
