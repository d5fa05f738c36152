package integration

import (
	"encoding/json"
	"os"
	"testing"

	"nomad-bridge-cni/test/lab"
)

// limits closes a network to the LAN: its containers' addresses and their ports.
const limits = `"ingress": "published", "allowFrom": ["198.51.100.0/24"]`

// appsOn returns the network "apps", with further keys for its bridge entry.
func appsOn(h *lab.Host, keys string, bridgeKeys ...string) *lab.Network {
	h.T.Helper()
	return h.Network("apps", keys, delegates(bridge("br0", "10.1.0.0/24", bridgeKeys...), `{"type": "firewall"}`, portmap))
}

// startedWhileOpen returns a container on port 8080 that the LAN reaches.
func startedWhileOpen(h *lab.Host) *lab.Container {
	h.T.Helper()
	routingLAN(h)
	c := appsOn(h, `"ingress": "open"`).Add(h.Container("old", 8080))
	h.LAN.Reaches(c.IP(), lab.Port, c.Name)
	h.LAN.Reaches(lab.HostV4, 8080, c.Name)
	return c
}

// closedToLAN fails the test unless c runs, and the LAN reaches neither its address
// nor its host port.
func closedToLAN(h *lab.Host, c *lab.Container) {
	h.T.Helper()
	h.Reaches(c.IP(), lab.Port, c.Name)
	hosts, ports := []string{c.IP(), lab.HostV4}, []int{lab.Port, c.Mappings[0].HostPort}
	together(h, 2, func(i int) error { return h.LAN.Miss(hosts[i], ports[i]) })
}

// The limits came with a container that has since left, so the only one that runs
// was started without them.
func TestLimitsOutlast(t *testing.T) {
	t.Parallel()
	const smallerMTU = `"mtu": 1400`
	event := func(name string, happen func(h *lab.Host), firewalls ...lab.Firewall) {
		scenario(t, name, func(h *lab.Host) {
			old := startedWhileOpen(h)
			n := appsOn(h, limits)
			n.Del(n.Add(h.Container("new")))
			happen(h)
			closedToLAN(h, old)
		}, firewalls...)
	}
	event("init after an edit", func(h *lab.Host) {
		appsOn(h, limits, smallerMTU)
		operate(h, "init")
	}, lab.IPTablesNFT, lab.NFTables)
	event("a failed ADD after an edit", func(h *lab.Host) {
		failedAdd(h, appsOn(h, limits, smallerMTU), h.Container("failed"))
	})
	event("a failed ADD that would have lifted them", func(h *lab.Host) {
		failedAdd(h, appsOn(h, `"ingress": "open"`, smallerMTU), h.Container("failed"))
	})
	event("a refused init that would have lifted them", func(h *lab.Host) {
		h.Sh("ip link add br1 type veth peer name other1")
		h.Network("apps", `"ingress": "open", "bridge": "br1", "subnets": ["10.1.0.0/24"]`)
		tryOperate(h, "init").exits(1)
	})
	event("an ADD under way that would lift them", func(h *lab.Host) {
		c := h.Container("slow")
		attaching := gated(h, "bridge", c, "hold; real")
		if !inBackground(h, appsOn(h, `"ingress": "open"`).Call("ADD", c).Cmd()).runUntil(attaching.reached) {
			h.T.Fatal("ADD did not run the bridge plugin")
		}
	})
	event("other calls and commands with a conflist that lacks them", func(h *lab.Host) {
		c := appsOn(h, limits).Add(h.Container("last"))
		n := appsOn(h, `"ingress": "open"`)
		n.Check(c)
		n.Del(c)
		n.Call("GC", nil).Set("cniVersion", `"1.1.0"`).Must()
		operate(h, "repair")
		operate(h, "gc")
	})
	event("a killed ADD after an edit", func(h *lab.Host) {
		interruptAdd(h, appsOn(h, limits, smallerMTU), h.Container("killed"))
		operate(h, "repair")
	})
	event("a DEL after a change of backend", func(h *lab.Host) {
		c := appsOn(h, limits).Add(h.Container("last"))
		appsOn(h, limits+`, "backend": "iptables"`).Del(c)
	})
	event("a move to another subnet", func(h *lab.Host) {
		h.Network("apps", limits, `"bridge": "br1", "subnets": ["10.2.0.0/24"]`).Add(h.Container("moved"))
	})
	event("a damaged network record", func(h *lab.Host) {
		h.Sh("truncate -s 50 " + lab.StateDir + "/networks/*")
		tryOperate(h, "repair")
	})
	event("a lost network record", func(h *lab.Host) {
		h.Sh("rm " + lab.StateDir + "/networks/*")
		h.Network("other", `"bridge": "br1", "subnets": ["10.2.0.0/24"]`).Add(h.Container("other"))
	})
	event("a failed ADD with all records lost", func(h *lab.Host) {
		h.Must(os.RemoveAll(lab.StateDir))
		failedAdd(h, appsOn(h, `"ingress": "open"`), h.Container("failed"))
	})
	// The result is out by then, so the ADD can no longer fail.
	event("an ADD that cannot store that they are lifted", func(h *lab.Host) {
		h.Must(os.MkdirAll(lab.StateDir+"/attachments/old@eth0.json.tmp/in-the-way", 0o700))
		out := appsOn(h, `"ingress": "open"`).Call("ADD", h.Container("late")).Must()
		var result struct{ IPs []any }
		if err := json.Unmarshal(out, &result); err != nil || len(result.IPs) != 1 {
			h.T.Errorf("the output is not one result: %v\n%s", err, out)
		}
	})
	event("drop-in remove with all records lost", func(h *lab.Host) {
		h.Must(os.RemoveAll(lab.StateDir))
		tryOperate(h, "drop-in", "remove", dropInDir)
	})
}

func TestLimitsOutlastAnADDThatBeganBeforeThem(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		old, slow := startedWhileOpen(h), h.Container("slow")
		attaching := gated(h, "bridge", slow, "hold; real")
		add := inBackground(h, appsOn(h, `"ingress": "open"`).Call("ADD", slow).Cmd())
		if !add.runUntil(attaching.reached) {
			h.T.Fatal("ADD did not run the bridge plugin")
		}
		appsOn(h, limits).Add(h.Container("new"))
		attaching.open()
		add.succeeds("the slow ADD")
		closedToLAN(h, old)
	})
}

func TestNewLimitsReachRunningContainers(t *testing.T) {
	t.Parallel()
	scenario(t, "by a repeated ADD, beside another edit", func(h *lab.Host) {
		old := startedWhileOpen(h)
		appsOn(h, limits, `"mtu": 1400`).Add(old)
		closedToLAN(h, old)
	})
	scenario(t, "by init, beside another edit", func(h *lab.Host) {
		old := startedWhileOpen(h)
		appsOn(h, limits, `"mtu": 1400`)
		operate(h, "init")
		closedToLAN(h, old)
	})
	scenario(t, "on the network's earlier subnet", func(h *lab.Host) {
		old := startedWhileOpen(h)
		h.Network("apps", limits, `"bridge": "br1", "subnets": ["10.2.0.0/24"]`).Add(h.Container("new"))
		closedToLAN(h, old)
	})
}

func TestLiftedLimitsReachRunningContainers(t *testing.T) {
	t.Parallel()
	lifted := func(name string, lift func(h *lab.Host, opened *lab.Network)) {
		scenario(t, name, func(h *lab.Host) {
			routingLAN(h)
			old := appsOn(h, limits).Add(h.Container("old", 8080))
			lift(h, appsOn(h, `"ingress": "open"`, `"mtu": 1400`))
			h.LAN.Reaches(old.IP(), lab.Port, old.Name)
			h.LAN.Reaches(lab.HostV4, 8080, old.Name)
		})
	}
	lifted("by an ADD whose container has left", func(h *lab.Host, opened *lab.Network) {
		opened.Del(opened.Add(h.Container("new")))
		operate(h, "repair")
	})
	lifted("by init", func(h *lab.Host, _ *lab.Network) { operate(h, "init") })
}

// onSharedSubnet returns a network that leases the addresses from first to last of 10.1.0.0/24.
func onSharedSubnet(h *lab.Host, name, first, last, keys string) *lab.Network {
	return h.Network(name, keys, delegates(`{"type": "bridge", "bridge": "br0", "isGateway": true, "ipam": {"type": "host-local",
			"subnet": "10.1.0.0/24", "rangeStart": "`+first+`", "rangeEnd": "`+last+`", "routes": [{"dst": "0.0.0.0/0"}]}}`,
		`{"type": "firewall"}`, portmap))
}

// Two networks share a subnet, and one drops its limits. Its call may be refused.
func TestOneNetworkCannotOpenAnother(t *testing.T) {
	t.Parallel()
	call := func(name string, send func(h *lab.Host, opened *lab.Network, c *lab.Container)) {
		scenario(t, name, func(h *lab.Host) {
			routingLAN(h)
			c := onSharedSubnet(h, "apps", "10.1.0.10", "10.1.0.19", limits).Add(h.Container("web", 8080))
			private := onSharedSubnet(h, "private", "10.1.0.20", "10.1.0.29", limits).Add(h.Container("db", 8081))
			send(h, onSharedSubnet(h, "apps", "10.1.0.10", "10.1.0.19", `"ingress": "open"`), c)
			closedToLAN(h, private)
		})
	}
	call("by a repeated ADD", func(h *lab.Host, opened *lab.Network, c *lab.Container) {
		if err := opened.TryAdd(c); err != nil {
			h.Refused(err, codeConfig)
		}
	})
	call("by init", func(h *lab.Host, _ *lab.Network, _ *lab.Container) { tryOperate(h, "init") })
	call("by a CHECK that rebuilds a record", func(h *lab.Host, opened *lab.Network, c *lab.Container) {
		h.Write(recordPath(c), "{", 0o600)
		opened.Check(c)
	})
}

// With its one record damaged, the limited network seems as idle as the open one.
func TestIdleNetworkCannotOpenAContainerWithADamagedRecord(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		routingLAN(h)
		idle := onSharedSubnet(h, "apps", "10.1.0.10", "10.1.0.19", `"ingress": "open"`)
		idle.Del(idle.Add(h.Container("web")))
		private := onSharedSubnet(h, "private", "10.1.0.20", "10.1.0.29", limits).Add(h.Container("db", 8081))
		h.Write(recordPath(private), "{", 0o600)
		tryOperate(h, "repair")
		closedToLAN(h, private)
	})
}

// Records are out of sight when Nomad runs in a container with a /run of its own,
// and a command is given on the host.
func TestLoopbackStaysPrivateWithoutRecords(t *testing.T) {
	t.Parallel()
	event := func(name string, happen func(h *lab.Host), firewalls ...lab.Firewall) {
		scenario(t, name, func(h *lab.Host) {
			h.Serve(lab.Port)
			c := h.Network("apps").Add(h.Container("web", 8080))
			routeLoopbackVia(c.Netns, "172.26.80.1")
			h.Must(os.RemoveAll(lab.StateDir))
			happen(h)
			c.Reaches("172.26.80.1", lab.Port, "host")
			c.Misses(localhost, lab.Port)
		}, firewalls...)
	}
	event("repair", func(h *lab.Host) { tryOperate(h, "repair") }, lab.IPTablesNFT, lab.NFTables)
	event("DEL of an unknown container", func(h *lab.Host) { h.Network("apps").Del(h.Container("unknown")) })
	event("ADD on an IPv6 network", func(h *lab.Host) {
		h.Network("six", `"bridge": "br1", "subnets": ["fd00:1::/64"]`).Add(h.Container("six"))
	})
}
