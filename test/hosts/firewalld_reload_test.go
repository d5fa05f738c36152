package hosts

import (
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	"nomad-bridge-cni/test/lab"
)

func TestFirewalldReloadCostsNothing(t *testing.T) {
	both(t, func(h *host) {
		f := h.startFirewalld("external")
		untouched := f.configuration()
		for _, plugin := range []string{"bridge", "host-local", "firewall", "portmap"} {
			h.Shadow(plugin, `fail "a stock plugin was called"`)
		}
		n := h.Network("apps", dualStack, `"builtin": true`)
		// The first calls come at once, and no init before them.
		burst := []*lab.Container{h.Container("web", 8080), h.Container("b"), h.Container("c")}
		var wg sync.WaitGroup
		for _, c := range burst {
			wg.Go(func() {
				if err := n.TryAdd(c); err != nil {
					h.T.Error(err)
				}
			})
		}
		wg.Wait()
		web := burst[0]
		works := func() {
			h.T.Helper()
			connectsOut(burst...)
			web.Reaches(lab.FarV6, lab.Port, "far")
			web.Reaches(lab.HostV4, lab.Port, "host")
			h.LAN.Reaches(lab.HostV4, 8080, "web")
			h.LAN.Misses(web.IP(), lab.Port)
			h.LAN.Misses(lab.HostV4, lab.Port)
		}
		works()
		f.withoutBus(func() {
			n.Del(n.Add(h.Container("fast", 8081)))
			h.Sh("nft add table inet other") // so that everything is compared
			n.Del(n.Add(h.Container("slow", 8081)))
		})
		f.reload()
		works()
		h.operate("repair")
		h.healthy()

		bridge := f.cmd("--zone=trusted --list-interfaces")
		for _, mend := range []func(){func() { n.Check(web) }, func() { contains(h, h.operate("repair"), "Mended") }} {
			f.cmd("--zone=trusted --remove-interface=" + bridge)
			f.cmd("--permanent --zone=trusted --remove-interface=" + bridge)
			web.Misses(lab.FarV4, lab.Port)
			contains(h, strings.Join(h.finds("firewalld-wrong").Details, "\n"), bridge, "runtime", "permanent")
			contains(h, h.operate("list", "--prometheus"), `drift{kind="firewalld"} 2`)
			mend()
			connectsOut(web)
			equal(h, "repair", h.operate("repair", "--dry-run"), "Nothing to mend.")
		}

		// What is permanent is known as ours after a reboot, and needs firewalld to go.
		n.Del(burst...)
		h.Sh("ip link del " + bridge + "; rm -r " + lab.StateDir)
		f.stop()
		if _, err := h.try(lab.Binary(), "reset"); err == nil || !strings.Contains(err.Error(), "until it runs") {
			h.T.Errorf("reset without firewalld: %v", err)
		}
		f.start()
		contains(h, h.operate("reset", "--dry-run"), bridge+" is no longer needed in zone trusted")
		equal(h, "after a dry run", f.cmd("--zone=trusted --list-interfaces"), bridge)
		h.operate("reset")
		equal(h, "firewalld's configuration", f.configuration(), untouched)
		h.Sh("test ! -e /var/lib/nomad-bridge-cni/firewalld.json")
	})
}

func TestFirewalldAdmitsAnExplicitlyOpenNetwork(t *testing.T) {
	// firewalld flushes only the nft variant's rules.
	on(t, []lab.Firewall{lab.IPTablesNFT, lab.IPTablesLegacy, lab.NFTables}, func(h *host) {
		h.run("firewall-offline-cmd", "--new-ipset=banned", "--type=hash:ip")
		f := h.startFirewalld("external")
		closed := h.Network("closed", `"subnets": ["172.26.96.0/24"]`, `"bridge": "closed0"`).Add(h.Container("closed", 8081))
		// The one reload must cost nobody what they have set at run time.
		f.cmd("--zone=external --add-port=7001/tcp")
		f.cmd("--zone=external --add-service=dns")
		f.cmd("--zone=external --remove-service=ssh")
		f.cmd("--zone=external --remove-masquerade")
		f.cmd("--zone=external --add-forward-port=port=7002:proto=tcp:toport=7001")
		f.cmd("--zone=drop --add-source=203.0.113.0/24")
		f.cmd("--permanent --zone=work --add-interface=moved0")
		f.cmd("--zone=home --add-interface=moved0")
		f.cmd("--ipset=banned --add-entry=203.0.113.9")
		f.cmd("--direct --add-chain ipv4 filter bans")
		f.cmd("--direct --add-rule ipv4 filter bans 0 -s 203.0.113.10 -j DROP")
		f.cmd("--direct --add-passthrough ipv4 -A bans -s 203.0.113.11 -j DROP")
		h.Sh("iptables -N theirs; iptables -A theirs -j DROP; iptables -A CNI-ADMIN -d 203.0.113.1 -j DROP")
		theirs := func() string {
			return f.cmd("--info-zone=external") + f.cmd("--info-zone=drop") + f.cmd("--info-zone=home") + f.cmd("--ipset=banned --get-entries") +
				f.cmd("--direct --get-all-rules") + h.Sh("iptables -S theirs; iptables -S CNI-ADMIN; iptables-nft -S bans")
		}
		before := theirs()

		n := h.Network("apps", dualStack, `"ingress": "open"`)
		web := n.Add(h.Container("web", 8080))
		equal(h, "other programs' settings", theirs(), before)
		equal(h, "a chain left by the reload", strings.Contains(h.Rules(), "NOMAD-CNI-RELOAD"), false)
		open := func() {
			h.T.Helper()
			h.LAN.Reaches(web.IP(), lab.Port, "web")
			h.LAN.Reaches(web.IP6(), lab.Port, "web")
			h.LAN.Misses(closed.IP(), lab.Port)
			h.LAN.Reaches(lab.HostV4, 8081, "closed")
			connectsOut(web, closed)
		}
		open()
		h.healthy()
		f.withoutBus(func() { n.Del(n.Add(h.Container("next"))) })
		h.Sh("iptables -F CNI-ADMIN")
		h.operate("repair")
		f.reload()
		open()

		h.run("firewall-cmd", "--policy=nomad-cni-open", `--remove-rich-rule=rule family="ipv4" destination address="172.26.80.0/20" accept`)
		contains(h, h.operate("repair"), "policy nomad-cni-open", "runtime")
		open()

		// Without the key firewalld decides again. No edit takes another reload.
		table := func() string { return h.Sh("nft -a list table inet firewalld | head -1") }
		loaded := table()
		h.Network("apps", dualStack)
		h.operate("init")
		h.LAN.Misses(web.IP(), lab.Port)
		equal(h, "permanent rules", f.cmd("--permanent --policy=nomad-cni-open --list-rich-rules"), "")
		h.Network("apps", dualStack, `"ingress": "open"`)
		h.operate("init")
		open()

		n.Del(web)
		closed.Die()
		h.await(func() error { _, err := h.try(lab.Binary(), "reset"); return err })
		equal(h, "policies", f.cmd("--permanent --get-policies"), "allow-host-ipv6")
		equal(h, "runtime rules", f.cmd("--policy=nomad-cni-open --list-rich-rules"), "")
		equal(h, "firewalld's table", table(), loaded)
	})
}

// Docker writes its rules again as soon as firewalld reloads, while we put them back too.
func TestOurReloadOfFirewalldSparesDocker(t *testing.T) {
	both(t, func(h *host) {
		n := h.Network("apps")
		web := n.Add(h.Container("web", 8080))
		h.startFirewalld("public") // later than the container
		d := h.startDocker()
		theirs := d.container("theirs", publish(9000)...)
		h.Sh("iptables -I DOCKER-USER -s " + lab.FarV4 + " -m conntrack --ctstate NEW -j DROP")
		h.operate("repair")
		web.Reaches(lab.HostV4, lab.Port, "host")

		h.Network("apps", `"ingress": "open"`)
		h.operate("init")
		h.await(func() error {
			before := h.Rules()
			if time.Sleep(2 * time.Second); h.Rules() != before {
				return errors.New("dockerd is still writing its rules")
			}
			return h.LAN.Reach(lab.HostV4, 9000, "theirs")
		})
		theirs.Reaches(lab.FarV4, lab.Port, "far")
		h.LAN.Reaches(web.IP(), lab.Port, "web")
		h.LAN.Reaches(lab.HostV4, 8080, "web")
		h.Far.Misses(lab.HostV4, 8080)
		// Where Docker has put its own accepts by now depends on who wrote first.
		contains(h, h.run("iptables", "-S", "DOCKER-USER"), "-s "+lab.FarV4+"/32")
	})
}

func TestAgentFollowsFirewalld(t *testing.T) {
	on(t, []lab.Firewall{lab.IPTablesNFT}, func(h *host) {
		f := h.startFirewalld("public")
		web := h.Shipped("bridge").Add(h.Container("web", 8080))
		a := h.StartAgent("--interval", "1h")
		a.AwaitMetric("agent_sweeps_total", 1)
		// The reload flushes iptables, and now loses the binding as well.
		f.cmd("--permanent --zone=trusted --remove-interface=nomad-cni0")
		f.cmd("--reload")
		a.AwaitMetric(`repair_changes_total{kind="firewalld"}`, 1)
		h.await(func() error { return h.LAN.Reach(lab.HostV4, 8080, "web") })
		connectsOut(web)
		equal(h, "the bridge's zone", f.cmd("--get-zone-of-interface=nomad-cni0"), "trusted")
	})
}
