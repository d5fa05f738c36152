package hosts

import (
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
)

// The rules of FORWARD that lead to the admin chains and the stock plugin's accepts, and to ours.
const (
	sharedJump = `-m comment --comment "CNI firewall plugin rules" -j CNI-FORWARD`
	ourJump    = "-j NOMAD-CNI-FORWARD"
)

func TestDockersDropsHoldWhoeverStartedFirst(t *testing.T) {
	for _, first := range []string{"docker", "plugin"} {
		t.Run(first, func(t *testing.T) {
			both(t, func(h *host) {
				n, web := h.Shipped("bridge"), h.Container("web", 8080)
				if first == "plugin" {
					n.Add(web)
				}
				d := h.startDocker()
				h.run("docker", "network", "create", "--internal", "--subnet", "172.30.0.0/24", "private")
				d.container("hidden", "--network", "private")
				h.Sh("iptables -I DOCKER-USER -s " + lab.FarV4 + " -m conntrack --ctstate NEW -j DROP")
				if first == "docker" {
					n.Add(web)
				}
				hidden := d.address("hidden")
				h.Reaches(hidden, lab.Port, "hidden")
				holds := func() {
					h.T.Helper()
					h.LAN.Reaches(lab.HostV4, 8080, "web")
					web.Reaches(lab.FarV4, lab.Port, "far")
					h.Far.Misses(lab.HostV4, 8080)
					web.Misses(hidden, lab.Port)
					equal(h, "repair", h.operate("repair", "--dry-run"), "Nothing to mend.")
				}
				holds()
				h.run("docker", "network", "create", "other")
				holds()

				// Some other program puts both jumps on top.
				onTop := func() {
					for _, jump := range []string{ourJump, sharedJump} {
						h.Sh("iptables -D FORWARD " + jump + "; iptables -I FORWARD " + jump)
					}
					h.Far.Reaches(lab.HostV4, 8080, "web")
				}
				onTop()
				contains(h, strings.Join(h.finds("rules-order").Details, "\n"), "before Docker's chains")
				contains(h, h.operate("list", "--prometheus"), `drift{kind="order"} 2`)
				n.Check(web)
				holds()

				// A large ruleset is read chain by chain.
				h.ForeignRules(2000)
				h.Sh("iptables -I FORWARD -s 203.0.113.1 -j DROP")
				onTop()
				n.Add(h.Container("next"))
				holds()
			})
		})
	}
}

// Docker may start long after the init unit: by its socket, or by hand.
func TestInitLeavesDockerItsDropPolicy(t *testing.T) {
	both(t, func(h *host) {
		h.Sysctl("net/ipv4/ip_forward", "0")
		n := h.Shipped("bridge")
		h.operate("init")
		equal(h, "repair", h.operate("repair"), "Nothing to mend.")
		h.healthy()
		d := h.startDocker()
		contains(h, h.run("iptables", "-S", "FORWARD"), "-P FORWARD DROP")

		// The first container does not wait for Docker.
		d.stop()
		h.Sysctl("net/ipv4/ip_forward", "0")
		h.operate("init")
		n.Add(h.Container("web")).Reaches(lab.FarV4, lab.Port, "far")
	})
}
