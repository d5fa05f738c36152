package integration

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
)

func TestVMLoopbackStaysPrivateThroughAFlush(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.IPTablesLegacy, lab.NFTables}, func(h *lab.Host) {
		h.Serve(lab.Port)
		const ptp = `{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.2.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}`
		bridged := h.Network("apps").Add(h.Container("bridged", 8080))
		routed := h.Network("ptp", delegates(ptp, portmap)).Add(h.Container("routed", 8081))
		routeLoopbackVia(bridged.Netns, "172.26.80.1")
		routeLoopbackVia(routed.Netns, "10.2.0.1")
		forbidden, control := &streams{h: h}, &streams{h: h}
		forbidden.add(bridged.Netns, h.Netns, localhost)
		forbidden.add(routed.Netns, h.Netns, localhost)
		control.between(streamSocket(h, relay(h), 0), streamSocket(h, h.Netns, 6000), "a link that is not ours", localhost, 6000)
		forbidden.start()
		control.start()

		loadBridgeNetfilter(h)
		for _, filtered := range []string{"0", "1"} {
			h.Sysctl("net/bridge/bridge-nf-call-iptables", filtered)
			p := &paths{h: h}
			p.open(h.Netns, localhost, 8080, "bridged").open(h.Netns, localhost, 8081, "routed").try()
			flush(h)
			p.closed(bridged.Netns, localhost, lab.Port).closed(routed.Netns, localhost, lab.Port).try()
			operate(h, "repair")
			forbidden.noneArrived("with bridge-nf-call-iptables " + filtered)
		}
		control.allArrive()
	})
}

func TestVMPublishedHoldsThroughAFlush(t *testing.T) {
	lab.Parallel(t)
	for name, setup := range map[string]struct {
		firewall lab.Firewall
		keys     string
	}{"bridge": {lab.IPTablesNFT, flushSubnets}, "ptp": {lab.NFTables, flushPTP}} {
		t.Run(name, func(t *testing.T) {
			onOneBackend(t, setup.firewall, func(h *lab.Host) { publishedHolds(h, setup.keys) })
		})
	}
}

func publishedHolds(h *lab.Host, openKeys string) {
	routeFlushSubnets(h)
	n := h.Network("apps", strings.Replace(openKeys, `"open"`, `"published"`, 1))
	web, db := n.Add(h.Container("web", 8080)), n.Add(h.Container("db"))
	p := &paths{h: h}
	p.open(h.LAN, lab.HostV4, 8080, "web").open(h.LAN, lab.HostV6, 8080, "web").open(db.Netns, lab.HostV4, 8080, "web")
	p.open(db.Netns, lab.FarV4, lab.Port, "far").open(db.Netns, web.IP6(), lab.Port, "web").try()
	forbidden := &streams{h: h}
	forbidden.add(h.LAN, db.Netns, db.IP(), db.IP6())
	forbidden.start()

	for _, fault := range []string{"iptables -t mangle -F; ip6tables -t mangle -F; iptables -F; ip6tables -F", "nft flush ruleset"} {
		h.Sh(fault)
		p.open(h.Netns, db.IP(), lab.Port, "db").open(h.Netns, db.IP6(), lab.Port, "db")
		p.closed(h.LAN, db.IP(), lab.Port).closed(h.LAN, db.IP6(), lab.Port).try()
		operate(h, "repair")
		forbidden.noneArrived("after " + fault)
	}
	h.Network("apps", openKeys).Add(h.Container("opener"))
	forbidden.allArrive()
}

// The bandwidth plugin wants a qdisc in the guard's place. Both must work, whichever comes first.
func TestVMBandwidthBesideTheGuard(t *testing.T) {
	const (
		limits = `{"type": "bandwidth", "egressRate": 80000000, "egressBurst": 800000, "ingressRate": 80000000, "ingressBurst": 800000}`
		routes = `"ipam": {"type": "host-local", "routes": [{"dst": "0.0.0.0/0"}], "subnet": `
		ours   = `{"type": "nomad-bridge-cni", ` + lab.PolicyKey + `, `
	)
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.NeedLink("ifb")
		loadBridgeNetfilter(h)
		showConflistsToCalls(h)
		h.Connect()
		h.WritePolicy(jailPolicy)
		var jailed []*lab.Container
		for name, plugins := range map[string]string{
			"delegate": ours + delegates(`{"type": "bridge", "bridge": "br1", "isGateway": true, `+routes+`"10.1.0.0/24"}}`, limits) + `}`,
			"chained":  ours + `"builtin": true, "bridge": "br2", "subnets": ["10.2.0.0/24"]}, ` + limits,
			"ptp":      ours + delegates(`{"type": "ptp", `+routes+`"10.3.0.0/24"}}`) + `}, ` + limits,
		} {
			n := h.Conflist(`{"cniVersion": "1.0.0", "name": "` + name + `", "plugins": [` + plugins + `]}`)
			c := n.Add(h.Container(name).As("jail/job"))
			h.Must(h.Transfer(c.IP(), 9000, c.Netns, 9000))
			n.Check(c)
			jailed = append(jailed, c)
		}
		// Each container's megabyte has passed a shaper on the way in, and another on the way out.
		shaped := regexp.MustCompile(`qdisc tbf .* rate 80Mbit .*\n Sent \d{7} bytes`)
		equal(h, "shapers that have seen the transfer", len(shaped.FindAllString(h.Sh("tc -s qdisc"), -1)), 2*len(jailed))

		// Without tcx, the guards follow a moment after the bandwidth plugin.
		h.Eventually(func() error {
			if pending := operate(h, "repair", "--dry-run"); strings.Contains(pending, "tc guard") {
				return errors.New(pending)
			}
			return nil
		})
		forbidden := &streams{h: h}
		for _, c := range jailed {
			forbidden.add(c.Netns, h.LAN, lab.LANV4)
			h.LAN.Sh("ip route add " + c.IP() + " via " + lab.HostV4)
			forbidden.add(h.LAN, c.Netns, c.IP())
		}
		forbidden.start()
		flush(h)
		forbidden.noneArrived("after a flush")
	})
}

// An operator's marks, routing and filters go on as without the guard, and no rule sees a pass mark.
func TestVMGuardLeavesOthersAlone(t *testing.T) {
	lab.Parallel(t)
	for name, keys := range map[string]string{"bridge": flushSubnets + `, "builtin": true`, "ptp": flushPTP} {
		t.Run(name, func(t *testing.T) {
			onOneBackend(t, lab.NFTables, func(h *lab.Host) { guardLeavesOthersAlone(h, keys) })
		})
	}
}

func guardLeavesOthersAlone(h *lab.Host, keys string) {
	routeFlushSubnets(h)
	showConflistsToCalls(h)
	loadBridgeNetfilter(h)
	h.WritePolicy(jailPolicy)
	n := h.Network("apps", lab.PolicyKey, keys)
	web, jail := n.Add(h.Container("web").As("prod/web")), n.Add(h.Container("jail").As("jail/job"))
	api := n.Add(h.Container("api").As("prod/api"))
	agent := h.StartAgent()
	// Only a packet with exactly the mark 7 has a route to the far machine.
	h.Sh(`ip route add blackhole ` + lab.FarV4 + `; ip route add default via ` + lab.RouterV4 + ` table 7; ip rule add fwmark 7 table 7
		nft -f - <<-END
		table inet own {
			set marks { type mark . ifname . ifname . inet_proto; flags dynamic; }
			chain pre { type filter hook prerouting priority -150; ip daddr ` + lab.FarV4 + ` mark set 7; }
			chain through { type filter hook forward priority 0; mark & 0xff000000 != 0 add @marks { mark . iifname . oifname . meta l4proto }; }
			chain post { type filter hook postrouting priority 200; mark & 0xff000000 != 0 add @marks { mark . iifname . oifname . meta l4proto }; mark set 3; }
			chain in { type filter hook input priority 0; mark & 0xff000000 != 0 add @marks { mark . iifname . oifname . meta l4proto }; mark set 3; }
		}
		END`)
	h.Serve(lab.Port)
	allowed := func() {
		h.T.Helper()
		p := &paths{h: h}
		p.open(web.Netns, lab.FarV4, lab.Port, "far").open(web.Netns, api.IP(), lab.Port, "api")
		p.open(web.Netns, "10.61.0.1", lab.Port, "host").open(h.LAN, web.IP6(), lab.Port, "web").try()
	}
	allowed()
	lacks(h, h.Sh("nft list set inet own marks"), "elements")

	// The agent puts a guard back. Another program's filter beside it stays when the policy ends.
	veth := regexp.MustCompile(`veth[0-9a-f]+`).FindString(recordOf(h, jail))
	h.Sh("tc filter del dev " + veth + " egress")
	h.Eventually(func() error {
		if !strings.Contains(h.Sh("tc filter show dev "+veth+" egress"), "bpf") {
			return fmt.Errorf("the agent has not mended %s", veth)
		}
		return nil
	})
	agent.Terminate()
	h.Sh("tc filter add dev " + veth + " egress prio 9 u32 match u32 0 0 flowid 1:1")
	h.Network("apps", keys)
	operate(h, "policy", "apply")
	filters := h.Sh("tc filter show dev " + veth + " egress")
	contains(h, filters, "pref 9 u32")
	lacks(h, filters+h.Sh("ip xfrm policy"), "bpf", "block")
	allowed()
	web.Reaches(jail.IP(), lab.Port, "jail")
}

func TestVMAloneWithoutTheGuardsModules(t *testing.T) {
	lab.NeedVM(t)
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		loader := strings.TrimSpace(h.Sh("cat /proc/sys/kernel/modprobe"))
		h.Write("/tmp/modprobe-without-tc", "#!/bin/sh\ncase \"$*\" in *cls_bpf*) exit 1;; esac\nexec "+loader+" \"$@\"\n", 0o755)
		h.Eventually(func() error { _, err := h.Try("modprobe -r cls_bpf"); return err })
		h.Sh("modprobe br_netfilter")
		h.Sysctl("kernel/modprobe", "/tmp/modprobe-without-tc")
		defer h.Sysctl("kernel/modprobe", loader)

		h.Connect()
		answers(h, 8080, h.Network("apps").Add(h.Container("web", 8080)))
		examine(h).has("error", "rules-missing", "the tc guard of 127.0.0.0/8")
		h.WritePolicy(jailPolicy)
		n := h.Network("limited", lab.PolicyKey, `"bridge": "br1", "subnets": ["10.1.0.0/24"]`)
		c := h.Container("api").As("prod/api")
		contains(h, fmt.Sprint(n.TryAdd(c)), "the policy's tc guard", "cls_bpf")

		operate(h, "init")
		h.Reaches(n.Add(c).IP(), lab.Port, "api")
	})
}

// showConflistsToCalls lets an ADD find its conflist, as it does under Nomad. Where that has no bandwidth
// plugin, a veth then gets its guard on a qdisc. Otherwise it gets it through tcx, if the kernel has that.
func showConflistsToCalls(h *lab.Host) { h.Must(os.Setenv("NETCONFPATH", lab.ConfDir)) }

// loadBridgeNetfilter is for the VM, in which that is a module. Elsewhere the kernel has it already.
func loadBridgeNetfilter(h *lab.Host) {
	if os.Getenv("LAB_VM") != "" {
		h.Sh("modprobe br_netfilter")
	}
}
