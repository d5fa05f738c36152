package integration

import (
	"testing"

	"nomad-bridge-cni/test/lab"
)

// inBothFamilies runs a script once with each family's iptables as $ipt, and Far's address as $far.
func inBothFamilies(h *lab.Host, script string) {
	h.T.Helper()
	h.Sh("ipt=iptables far=" + lab.FarV4 + "\n" + script + "\nipt=ip6tables far=" + lab.FarV6 + "\n" + script)
}

// onlyFarIsBanned checks that the container on port 8080 and the LAN reach each other, and
// that Far and the container do not.
func onlyFarIsBanned(h *lab.Host, c *lab.Container) {
	h.T.Helper()
	all(h, reach(h.LAN, lab.HostV4, 8080, c.Name), reach(h.LAN, lab.HostV6, 8080, c.Name),
		reach(c.Netns, lab.LANV4, lab.Port, "lan"), reach(c.Netns, lab.LANV6, lab.Port, "lan"),
		miss(h.Far, lab.HostV4, 8080), miss(h.Far, lab.HostV6, 8080), miss(c.Netns, lab.FarV4, lab.Port), miss(c.Netns, lab.FarV6, lab.Port))
}

func TestOperatorsDropsWinOverOurAccepts(t *testing.T) {
	firewalls := map[string]string{
		"before a policy":   `$ipt -P FORWARD DROP; $ipt -A FORWARD -s $far -j DROP`,
		"in a chain":        `$ipt -N bans2; $ipt -A FORWARD -j bans2; $ipt -A FORWARD -j LOG; $ipt -A FORWARD -j REJECT; $ipt -A bans2 -s $far -j DROP`,
		"a list of who may": `$ipt -N may; $ipt -A FORWARD -j may; $ipt -A may ! -s $far -j RETURN; $ipt -A may -j DROP`,
		"a catch-all by -g": `$ipt -N end; $ipt -A end -j DROP; $ipt -A FORWARD -s $far -j end; $ipt -A FORWARD -g end`,
		"a chain that bans use too": `$ipt -N log; $ipt -A log -p udp --dport 137 -j DROP; $ipt -A log -j DROP
			$ipt -A FORWARD -s $far -j log; $ipt -A FORWARD -j log`,
		"one for a protocol": `$ipt -A FORWARD -s $far -j DROP; $ipt -A FORWARD -p udp -j REJECT; $ipt -A FORWARD -p tcp -j REJECT; $ipt -A FORWARD -j DROP`,
	}
	body := func(large bool) func(h *lab.Host) {
		return func(h *lab.Host) {
			h.Connect()
			if large { // it is read chain by chain
				h.ForeignRules(2000)
			}
			n := h.Network("apps", dualStack, builtin)
			c := n.Add(h.Container("web", 8080))
			for name, script := range firewalls {
				h.T.Log(name)
				inBothFamilies(h, "$ipt -P FORWARD ACCEPT; $ipt -F FORWARD; "+script)
				n.Check(c)
				onlyFarIsBanned(h, c)
				equal(h, name, operate(h, "repair", "--dry-run"), "Nothing to mend.\n")
			}

			// One chain serves INPUT too, and holds the catch-all. It must not open the host.
			h.Serve(lab.Port)
			inBothFamilies(h, `$ipt -P FORWARD ACCEPT; $ipt -F FORWARD; $ipt -N site; $ipt -A site -p icmpv6 -j ACCEPT
				$ipt -A site -s $far -j DROP; $ipt -A site -j DROP; $ipt -A FORWARD -j site; $ipt -A INPUT -j site`)
			n.Check(c)
			onlyFarIsBanned(h, c)
			all(h, miss(c.Netns, lab.HostV4, lab.Port), miss(c.Netns, lab.HostV6, lab.Port))
			equal(h, "nested", operate(h, "repair", "--dry-run"), "Nothing to mend.\n")
			n.Del(c)
			operate(h, "reset")
			lacks(h, h.Rules(), "NOMAD-CNI")
		}
	}
	lab.Parallel(t)
	t.Run("small", func(t *testing.T) { lab.Each(t, body(false)) })
	t.Run("large", func(t *testing.T) { onOneBackend(t, lab.IPTablesNFT, body(true)) })
}

func TestADropThatIsAddedLaterWins(t *testing.T) {
	eachWayIn(t, func(h *lab.Host, network func() *lab.Network) {
		inBothFamilies(h, "$ipt -P FORWARD DROP")
		nomadAccepts(h, "iptables", "172.26.64.0/20")
		nomadAccepts(h, "ip6tables", "fd00:80::/64")
		n := network()
		c := n.Add(h.Container("web", 8080))

		inBothFamilies(h, "$ipt -A FORWARD -s $far -j DROP")
		examine(h).only("error", "rules-order", "NOMAD-CNI-FORWARD")
		n.Add(h.Container("next"))
		onlyFarIsBanned(h, c)
		healthy(h)

		// A drop of everything on top is no default.
		h.Sh("iptables -I FORWARD -j DROP")
		n.Check(c)
		h.LAN.Misses(lab.HostV4, 8080)
	})
}

func TestUFWRouteDenyWins(t *testing.T) {
	eachWayIn(t, func(h *lab.Host, network func() *lab.Network) {
		ufw := h.UFW()
		h.Sh(ufw + " --force enable")
		nomadAccepts(h, "iptables", "172.26.64.0/20")
		nomadAccepts(h, "ip6tables", "fd00:80::/64")
		c := network().Add(h.Container("web", 8080))
		h.Far.Reaches(lab.HostV4, 8080, "web")

		// No call follows any of these.
		inBothFamilies(h, ufw+" route deny from $far; "+ufw+" route deny to $far")
		onlyFarIsBanned(h, c)
		h.Sh(ufw + " default reject routed")
		onlyFarIsBanned(h, c)
		equal(h, "repair", operate(h, "repair", "--dry-run"), "Nothing to mend.\n")
	})
}
