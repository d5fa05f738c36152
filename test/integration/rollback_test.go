package integration

import (
	"testing"

	"nomad-bridge-cni/test/lab"
)

const shaper = `{"type": "bandwidth", "egressRate": 1000000, "egressBurst": 100000}`

func TestFailureAtEachStep(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		lists := map[string]string{
			"bridge":  delegates(bridge("br0", "10.1.0.0/24"), `{"type": "firewall", "ingressPolicy": "same-bridge"}`, portmap, shaper, `{"type": "tuning"}`),
			"macvlan": `"hostAccess": {}, ` + delegates(`{"type": "macvlan", `+lanIPAM4+`}`, portmap, `{"type": "tuning"}`),
		}
		steps := map[string][]string{"bridge": {"host-local", "bridge", "firewall", "bandwidth", "tuning"}, "macvlan": {"host-local", "macvlan", "tuning"}}
		if h.Firewall != lab.NFTables {
			steps["bridge"] = append(steps["bridge"], "portmap")
		}
		for name, list := range lists {
			n := h.Network(name, list)
			clean := h.Baseline(n)
			c := h.Container(name, 8080)
			for _, step := range steps[name] {
				for _, script := range []string{
					`fail injected`, // on DEL too
					`[ $CNI_COMMAND = ADD ] || { real; exit; }; real >/dev/null; echo injected >&2; kill -9 $$`,
				} {
					remove := h.Shadow(step, script)
					err := n.TryAdd(c)
					h.Refused(err, codeDelegate, "delegate")
					remove()
					h.Unchanged(clean)
					bare(h, c)
				}
				answers(h, 8080, n.Add(c))
				n.Del(c)
			}
			h.Unchanged(clean)
		}
	})
}

func TestHungDelegateIsEndedWithItsChildren(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		n := h.Network("apps", delegates(bridge("br0", "10.1.0.0/24"), portmap, `{"type": "tuning"}`))
		clean := h.Baseline(n)
		c := h.Container("web", 8080)
		remove := h.Shadow("tuning", `trap '' TERM; sleep 600 & echo $! >/run/lab/child; setsid sleep 600 & echo $! >/run/lab/daemon; wait`)
		_, err := n.Call("ADD", c).Set("timeout", `"3s"`).Run()
		h.Refused(err, codeRetry, "tuning", "timeout of 3s")
		ended(h, awaitPID(h, "/run/lab/child"))
		ended(h, awaitPID(h, "/run/lab/daemon"))
		h.Unchanged(clean)
		remove()

		n.Add(c)
		remove = h.Shadow("tuning", "sleep 600")
		_, err = n.Call("DEL", c).Set("timeout", `"1s"`).Run()
		h.Refused(err, codeRetry, "tuning")
		bare(h, c)
		h.Misses(localhost, 8080)
		remove()
		n.Del(c)
		h.Unchanged(clean)
	})
}

func TestSIGTERMRollsBack(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		n := h.Network("apps", delegates(bridge("br0", "10.1.0.0/24"), portmap, `{"type": "tuning"}`))
		clean := h.Baseline(n)
		h.Shadow("tuning", `[ $CNI_COMMAND != ADD ] || { kill -TERM $PPID; sleep 600; }; real`)
		c := h.Container("web", 8080)
		h.Refused(n.TryAdd(c), codeRetry, "terminated")
		h.Unchanged(clean)
		bare(h, c)
	})
}

func TestDelGoesOnPastAFailingDelegate(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		n := h.Network("apps", delegates(bridge("br0", "10.1.0.0/24"), portmap, shaper))
		clean := h.Baseline(n)
		for _, plugin := range []string{"bandwidth", "bridge", "host-local"} {
			c := n.Add(h.Container("of-"+plugin, 8080))
			remove := h.Shadow(plugin, `fail "Link not found: no such file or directory"`)
			h.Refused(n.TryDel(c), codeIncomplete, "Link missing")
			// go-cni takes either phrase for success, the second if there is no netns.
			if err := loadGoCNI(h, n).Remove(h.T.Context(), c.ID, ""); err == nil {
				h.T.Error("go-cni took the failure for a success")
			}
			bare(h, c)
			h.Misses(localhost, 8080)
			lacks(h, h.Sh("ls "+leases+"apps"), c.IP())
			remove()
			n.Del(n.Add(h.Container("after-" + plugin)))
			h.Unchanged(clean)
		}
	})
}

func TestForeignInterfaceIsNeverTouched(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		n := h.Network("apps")
		h.Baseline(n)
		c := h.Container("web", 8080)
		h.Sh("ip link add theirs type veth peer name eth0 netns web; ip -n web addr add 10.9.0.2/24 dev eth0")
		before, inside := h.Snapshot(), c.Sh("ip -o addr show eth0")
		h.Refused(n.TryAdd(c), codeInterfaceExists, "eth0")
		n.Del(c) // which a runtime sends after a failed ADD
		h.Unchanged(before)
		equal(h, "the interface", c.Sh("ip -o addr show eth0"), inside)

		// Nor by a late DEL of an attachment whose name it has taken.
		h.Sh("ip link del theirs")
		n.Add(c)
		h.Sh("ip -n web link del eth0; ip link add theirs type veth peer name eth0 netns web")
		n.Del(c)
		c.Sh("ip link show eth0")
		lacks(h, h.Sh("ls "+leases+"apps"), c.IP())
	})
}

func TestOperatorsBridgeKeepsItsSettings(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Sh(`ip link add br0 address 02:00:00:00:00:01 type bridge; ip link set br0 mtu 9000; ip addr add 10.1.0.1/24 dev br0; ip addr add 10.9.0.1/24 dev br0
			ip link set br0 up; iptables -N MINE; iptables -A FORWARD -j MINE; iptables -N CNI-ADMIN; iptables -A CNI-ADMIN -s 10.8.0.0/16 -j DROP`)
		n := h.Network("apps", `"bridge": "br0", "subnets": ["10.1.0.0/24"]`)
		c := n.Add(h.Container("web", 8080))
		answers(h, 8080, c)
		contains(h, c.Sh("ip link show eth0"), "mtu 9000")
		n.Del(c)
		contains(h, h.Sh("ip addr show br0; iptables -S"), "mtu 9000", "02:00:00:00:00:01", "10.9.0.1/24", "-A FORWARD -j MINE", "-A CNI-ADMIN -s 10.8.0.0/16 -j DROP")
	})
}
