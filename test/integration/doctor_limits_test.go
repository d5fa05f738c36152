package integration

import (
	"fmt"
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
)

const sysctlFile = "/etc/sysctl.d/99-nomad-bridge-cni.conf"

// restoreSysctlsAfter puts the guest's settings back when the test ends.
func restoreSysctlsAfter(t *testing.T, names string) {
	t.Helper()
	before := lab.OnVM(t, "sysctl "+names)
	t.Cleanup(func() { lab.OnVM(t, "rm -f "+sysctlFile+"; echo '"+before+"' | sysctl -p -") })
}

// The limits can be set only in the machine's first network namespace, so the guest itself
// is the host here, without a sandbox.
func TestVMAloneDoctorOnFullNeighbourTables(t *testing.T) {
	lab.NeedVM(t)
	h := lab.NewHost(t, lab.NFTables)
	peer, crowd := h.NewNetns("peer"), h.NewNetns("crowd")
	t.Cleanup(func() { lab.OnVM(t, "ip link del host0; ip netns del peer; ip netns del crowd") })
	h.Sh(`ip link add host0 up type veth peer name eth0 netns peer
		ip addr add 10.9.0.1/24 dev host0; ip addr add fd00:9::1/64 dev host0 nodad`)
	peer.Sh("ip link set lo up; ip link set eth0 up; ip addr add 10.9.0.2/24 dev eth0; ip addr add fd00:9::2/64 dev eth0 nodad")
	peer.Serve(lab.Port)
	crowd.Sh("ip link add eth0 up type veth peer name eth1; ip link set eth1 up; ip addr add 10.8.1.1/16 dev eth0")

	for _, family := range []struct{ name, settings, peer, neighbour string }{
		{"IPv4", "net.ipv4.neigh.default.", "10.9.0.2", "10.8.0."},
		{"IPv6", "net.ipv6.neigh.default.", "fd00:9::2", "fd00:8::"},
	} {
		restoreSysctlsAfter(t, family.settings+"gc_thresh2 "+family.settings+"gc_thresh3")
		h.Sh("sysctl -w " + family.settings + "gc_thresh2=50 " + family.settings + "gc_thresh3=100")
		entries := func(link, state string) string {
			return fmt.Sprintf("seq 200 | sed 's/.*/neigh replace %s& dev %s %s/' | ip -force -batch -", family.neighbour, link, state)
		}
		h.Sh(entries("host0", "lladdr 2:0:0:0:0:1 nud permanent"))
		d := examine(h)
		lacks(h, fmt.Sprint(d.Findings), "neighbours-full")

		// Entries that are being resolved cannot be evicted, and these stay so for long.
		crowd.Sh("sysctl -w " + strings.Replace(family.settings, "default", "eth0", 1) + "retrans_time_ms=600000")
		_, err := crowd.Try(entries("eth0", "nud none use"))
		contains(h, fmt.Sprint(err), "No buffer space available")
		h.Misses(family.peer, lab.Port)
		f := examine(h).has("error", "neighbours-full", "the "+family.name+" neighbour table", "gc_thresh3 is 100")

		h.Sh(f.Fix)
		h.Reaches(family.peer, lab.Port, "peer")
		lacks(h, fmt.Sprint(examine(h).Findings), "neighbours-full")
		contains(h, h.Sh("sysctl -p "+sysctlFile), family.settings+"gc_thresh3 = 8")
	}
}

// largePolicy has rules that share nothing.
func largePolicy(rules int) string {
	var list []string
	for i := range rules {
		list = append(list, fmt.Sprintf(`{"name": "r%d", "select": {"namespace": "prod", "job": "server%[1]d"},
			"ingress": [{"from": [{"namespace": "prod", "job": "client%[1]d"}], "ports": ["%d/tcp"]}]}`, i, 1000+i))
	}
	return `{"version": 1, "rules": [` + strings.Join(list, ",\n") + `]}`
}

// withPorts returns a container with many ports, from first onwards.
func withPorts(h *lab.Host, name string, first, count int) *lab.Container {
	var ports []int
	for i := range count {
		ports = append(ports, first+i)
	}
	return h.Container(name, ports...)
}

// inContainer runs body as root of an unprivileged container, and waits for it.
func inContainer(t *testing.T, name string, firewall lab.Firewall, body func(h *lab.Host)) {
	t.Helper()
	t.Run(name, func(t *testing.T) {
		t.Run(string(firewall), func(t *testing.T) {
			if lab.IsolateUnprivileged(t) {
				body(lab.NewHost(t, firewall))
			}
		})
	})
}

func TestVMAloneDoctorOnCappedNetlinkBuffers(t *testing.T) {
	const (
		usual            = "sysctl -w net.core.wmem_max=212992 net.core.rmem_max=212992 net.core.wmem_default=212992"
		raise            = "sysctl -w net.core.wmem_max=16777216 net.core.rmem_max=16777216"
		raiseForIPTables = raise + " net.core.wmem_default=1048576"
		outside          = "on the machine that runs this container: "
	)
	restoreSysctlsAfter(t, "net.core.wmem_max net.core.rmem_max net.core.wmem_default")
	lab.OnVM(t, usual)
	// An emulated processor can take longer to load these than a transaction may last.
	lab.OnVM(t, "modprobe -a bridge br_netfilter veth nf_tables nft_chain_nat nft_nat nft_masq nft_ct nft_fib_inet nft_reject_inet nft_meta_bridge nft_compat "+
		"xt_nat xt_mark xt_MASQUERADE xt_comment xt_multiport xt_addrtype xt_conntrack xt_tcpudp xt_TCPMSS")
	// A later test unloads the bridge module. A policy's modules hold it until their namespaces have gone.
	t.Cleanup(func() {
		lab.OnVM(t, `for try in $(seq 60); do rmmod $(ls /sys/module/bridge/holders) && exit; sleep 1; done; exit 1`)
	})
	// Each container's ports fit by themselves, and all of them together do not.
	addMany := func(h *lab.Host, containers, ports int) *lab.Container {
		n := h.Network("apps", dualStack)
		var last *lab.Container
		for i := range containers {
			last = n.Add(withPorts(h, fmt.Sprint("web", i), 10000+i*ports, ports))
		}
		return last
	}
	flush := func(h *lab.Host) { h.Sh("nft flush ruleset") }

	inContainer(t, "policy", lab.NFTables, func(h *lab.Host) {
		h.WritePolicy(largePolicy(3))
		n := h.Network("apps", dualStack, lab.PolicyKey)
		healthy(h)
		h.WritePolicy(largePolicy(400))
		readOnly(h, func() { examine(h).only("error", "netlink-capped", "the policy on disk", outside+raise+" &&") })
		contains(h, fmt.Sprint(n.TryAdd(h.Container("web").As("prod/web"))), "message too long", "unprivileged container", raise)
	})
	inContainer(t, "ports", lab.NFTables, func(h *lab.Host) {
		addMany(h, 3, 1000)
		examine(h).only("warning", "netlink-capped", "the port mappings", outside+raise+" &&")
		flush(h)
		tryOperate(h, "repair").exits(1, "unprivileged container", raise)
		examine(h).has("error", "netlink-capped", "the port mappings")
	})
	inContainer(t, "iptables-ports", lab.IPTablesNFT, func(h *lab.Host) {
		addMany(h, 3, 50)
		readOnly(h, func() {
			examine(h).only("warning", "netlink-capped", "iptables-restore", outside+raiseForIPTables+" &&")
		})
		flush(h)
		tryOperate(h, "repair").exits(1, "Message too long")
	})

	// With one family the transaction fits. The kernel's replies to it do not, which does no harm.
	inContainer(t, "replies", lab.NFTables, func(h *lab.Host) {
		h.WritePolicy(largePolicy(400))
		h.Network("apps", lab.PolicyKey)
		healthy(h)
		operate(h, "policy", "apply")
	})

	lab.OnVM(t, raise)
	inContainer(t, "raised", lab.NFTables, func(h *lab.Host) {
		last := addMany(h, 3, 1000)
		h.WritePolicy(largePolicy(400))
		h.Network("apps", dualStack, lab.PolicyKey)
		operate(h, "policy", "apply")
		flush(h)
		operate(h, "repair")
		answers(h, 12999, last)
		lacks(h, fmt.Sprint(examine(h).Findings), "netlink-capped")
	})
	lab.OnVM(t, raiseForIPTables)
	inContainer(t, "iptables-raised", lab.IPTablesNFT, func(h *lab.Host) {
		last := addMany(h, 3, 50)
		flush(h)
		operate(h, "repair")
		answers(h, 10149, last)
		healthy(h)
	})
}

// Whatever the machine's limits are, small rules fit, and trying them leaves the host as it is.
func TestDoctorInAnUnprivilegedContainer(t *testing.T) {
	lab.Parallel(t)
	for _, firewall := range []lab.Firewall{lab.IPTablesNFT, lab.NFTables} {
		inContainer(t, "small-"+string(firewall), firewall, func(h *lab.Host) {
			h.WritePolicy(largePolicy(3))
			c := h.Network("apps", dualStack).Add(h.Container("web", 8080))
			h.Network("later", lab.PolicyKey, `"bridge": "later0"`, `"subnets": ["10.7.0.0/24"]`)
			readOnly(h, func() { healthy(h) })
			answers(h, 8080, c)
		})
	}
}
