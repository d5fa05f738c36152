package integration

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
)

type doctorFinding struct {
	Severity, Code, Network, File, Cause, Fix string
	Line, Column                              int
	Details                                   []string
}

func (f doctorFinding) String() string {
	return fmt.Sprintf("%s %s %s %s:%d:%d %s %q %s\n", f.Severity, f.Code, f.Network, filepath.Base(f.File), f.Line, f.Column, f.Cause, f.Details, f.Fix)
}

type diagnosis struct {
	h        *lab.Host
	Findings []doctorFinding
	Paths    []struct{ Protocol, To, ContainerID, Listening string }
	Probes   []probed
}

// examine runs doctor, and checks that its exit status fits its findings.
func examine(h *lab.Host, args ...string) diagnosis {
	h.T.Helper()
	h.Must(os.MkdirAll("/run/nomad.d", 0o755))
	out := tryOperate(h, append([]string{"doctor", "--json", "--nomad-config", "/run/nomad.d"}, args...)...)
	d, status := diagnosis{h: h}, 0
	if err := json.Unmarshal([]byte(out.stdout), &d); err != nil {
		h.T.Fatalf("%v:\n%s%s", err, out.stdout, out.stderr)
	}
	if slices.ContainsFunc(d.Findings, func(f doctorFinding) bool { return f.Severity == "error" }) {
		status = 1
	}
	out.exits(status)
	return d
}

// besidesNomad leaves out the warning that every policy has on a host where no Nomad runs.
func (d diagnosis) besidesNomad() diagnosis {
	d.Findings = slices.DeleteFunc(slices.Clone(d.Findings), func(f doctorFinding) bool { return f.Code == "policy-unchecked" })
	return d
}

// has returns the finding of this kind that contains every phrase.
func (d diagnosis) has(severity, code string, phrases ...string) doctorFinding {
	d.h.T.Helper()
	for _, f := range d.Findings {
		if f.Severity == severity && f.Code == code && f.Fix != "" && !slices.ContainsFunc(phrases, func(p string) bool { return !strings.Contains(f.String(), p) }) {
			return f
		}
	}
	d.h.T.Fatalf("no %s %s with %q among:\n%s", severity, code, phrases, d.Findings)
	return doctorFinding{}
}

// only is has for a finding that must stand alone.
func (d diagnosis) only(severity, code string, phrases ...string) doctorFinding {
	d.h.T.Helper()
	if len(d.besidesNomad().Findings) > 1 {
		d.h.T.Errorf("want only %s, got:\n%s", code, d.Findings)
	}
	return d.has(severity, code, phrases...)
}

func healthy(h *lab.Host) {
	h.T.Helper()
	if d := examine(h).besidesNomad(); len(d.Findings) > 0 {
		h.T.Fatalf("findings on a healthy host:\n%s", d.Findings)
	}
}

// cure pastes a finding's fix into a shell, after which the host must be healthy.
func cure(h *lab.Host, f doctorFinding) {
	h.T.Helper()
	h.Sh("export CNI_PATH=" + strings.Join(h.Path, ":") + "\n" + f.Fix)
	healthy(h)
}

func listenTCP(h *lab.Host, c *lab.Container, address string) (listener net.Listener) {
	h.T.Helper()
	h.Must(c.Do(func() (err error) {
		listener, err = new(net.ListenConfig).Listen(h.T.Context(), "tcp", address)
		return err
	}))
	h.T.Cleanup(func() { _ = listener.Close() })
	return listener
}

func TestDoctorOnHealthyHosts(t *testing.T) {
	lab.Each(t, func(h *lab.Host) {
		h.Connect()
		apps, stock := h.Network("apps", dualStack, `"allowFrom": ["192.0.2.0/24"]`), wholeStockChain(h, "stock")
		lan := h.Network("lan", `"hostAccess": {}`, delegates(`{"type": "macvlan", `+lanIPAM4+`}`, portmap))
		ptp := h.Network("ptp", delegates(`{"type": "ptp", "ipMasq": true, "ipam": {"type": "host-local", "subnet": "10.6.0.0/24"}}`, portmap))
		readOnly(h, func() { healthy(h) })
		equal(h, "the state directory", stateFiles(h), "")
		operate(h, "init")
		healthy(h)
		c := apps.Add(h.Container("web", 8080))
		stock.Add(h.Container("stock", 8081))
		lan.Add(h.Container("sibling", 8082))
		ptp.Add(h.Container("routed", 8083))
		readOnly(h, func() { equal(h, "output", operate(h, "doctor"), "No problems (4 conflists, 4 running containers).\n") })
		apps.Del(c)
		healthy(h)
	})
}

func TestDoctorOnConflists(t *testing.T) {
	const entry = `{"type": "nomad-bridge-cni", "backend": "nftables", "capabilities": {"portMappings": true}`
	list := func(plugins string) string {
		return "{\"cniVersion\": \"1.0.0\",\n \"name\": \"apps\",\n \"plugins\": [\n" + plugins + "]}\n"
	}
	good := list(entry + "}")
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Sh("ip link add lan0 type veth peer name lan1")
		for _, c := range []struct {
			file, text, severity, code string
			phrases                    []string
		}{
			{"a.conflist", list(entry + "\n \"bridge\": \"x\"}"), "error", "conflist-invalid", []string{"a.conflist:5:2", "malformed JSON"}},
			{"a.conflist", list(entry + ",\n \"subnets\": [\"10.0.0.1/8\"]}"), "error", "conflist-invalid", []string{"a.conflist:5:2", "write 10.0.0.0/8"}},
			{"a.conflist", list(entry + ",\n  \"mtuFrom\": \"wg9\"}"), "error", "conflist-invalid", []string{"a.conflist:5:3", "wg9"}},
			{"a.conflist", list(bridge("br0", "10.0.0.0/33")), "warning", "conflist-invalid", []string{"a.conflist:5:34", "plugins[0].ipam.subnet"}},
			{"a.conflist", "\ufeff" + good, "error", "conflist-unloadable", []string{"a.conflist:1:1", "BOM"}},
			{"a.conflist", list(entry + "},"), "error", "conflist-unloadable", []string{"a.conflist:4:92", "trailing comma"}},
			{"a.json", good, "error", "conflist-unloadable", []string{"a.json:3:2", "mv -n " + lab.ConfDir + "/a.json " + lab.ConfDir + "/a.conflist"}},
			{"a b.conflist.txt", good, "warning", "conflist-ignored", []string{"'" + lab.ConfDir + "/a b.conflist'"}},
			{"a.conflist", list(entry + `, "somethingElse": 1}`), "warning", "conflist-ignored", []string{"somethingElse"}},
			{"a.conflist", list(`{"type": "nomad-bridge-cni"}`), "error", "port-capability", []string{"a.conflist:4:1", `"portMappings": true`}},
			{"a.conflist", list(bridge("br0", "10.1.0.0/24") + ",\n" + `{"type": "portmap"}`), "error", "port-capability", []string{"a.conflist:6:1", "portmap entry"}},
			{"a.conflist", list(entry + ", " + delegates(bridge("br0", "10.1.0.0/24")) + "}"), "warning", "port-capability", []string{"no delegate maps ports"}},
			{"a.conflist", list(entry + ", " + delegates(`{"type": "macvlan", "master": "lan0", `+lanIPAM4+`}`, portmap) + "}"), "warning", "no-host-access", []string{`"hostAccess": {}`}},
			{"a.conflist", list(entry + ", " + delegates(bridge("br0", "10.1.0.0/24"), `{"type": "consul-cni"}`, portmap) + "}"), "error", "delegate-missing", []string{`"consul-cni"`, lab.StockDir()}},
			{"a.conflist", list(`{"type": "bridge", "ipam": {"type": "whereabouts"}}`), "error", "delegate-missing", []string{`"whereabouts"`}},
		} {
			h.Write(filepath.Join(lab.ConfDir, c.file), c.text, 0o644)
			if f := examine(h).only(c.severity, c.code, c.phrases...); strings.HasPrefix(f.Fix, "mv ") {
				cure(h, f)
			}
			h.Must(os.RemoveAll(lab.ConfDir))
		}

		h.Write(lab.ConfDir+"/a.conflist", good, 0o644)
		h.Write(lab.ConfDir+"/b.conflist.bak", strings.Replace(good, "apps", "old", 1), 0o644)
		h.Write(lab.ConfDir+"/README", "notes", 0o644)
		healthy(h)
		h.Write(lab.ConfDir+"/b.conflist", good, 0o644)
		examine(h).only("warning", "conflist-duplicate", "b.conflist:2:2", "a.conflist already defines")
		contains(h, operate(h, "doctor"), "warning: conflist-duplicate in "+lab.ConfDir+"/b.conflist:2:2\n", "\n  fix: remove one", "0 errors and 1 warning (")
		h.Write(lab.ConfDir+"/b.conflist", strings.Replace(good, "apps", "twin", 1), 0o644)
		examine(h).only("warning", "subnet-overlap", "network twin", "network apps")
	})
}

func TestDoctorOnPlugins(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Network("apps")
		speaks := func(versions string) func() {
			return h.Shadow("bridge", `echo '{"cniVersion": "0.2.0", "supportedVersions": [`+versions+`]}'`)
		}
		speaks(`"0.1.0", "0.2.0"`)
		examine(h).only("error", "delegate-old", "bridge speaks CNI 0.1.0, 0.2.0")
		remove := speaks(`"0.3.1", "0.4.0"`)
		examine(h).only("warning", "delegate-old", "asks for 1.0.0")
		stock := wholeStockChain(h, "stock")
		examine(h).has("error", "delegate-old", "stock.conflist")
		h.Must(os.Remove(stock.File))
		remove()
		remove = h.Shadow("host-local", "exit 9")
		examine(h).only("error", "delegate-missing", "host-local does not run")
		remove()

		h.Path = []string{h.Path[0], lab.StockDir()}
		cure(h, examine(h).only("error", "delegate-missing", `no plugin "nomad-bridge-cni"`))
	})
}

func TestDoctorOnDrift(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		n := h.Network("apps")
		c := n.Add(h.Container("web", 8080))
		flush(h)
		cure(h, examine(h).only("error", "rules-missing", "repair"))
		if h.Firewall != lab.NFTables {
			h.Sh("iptables -I FORWARD -m comment --comment 'CNI firewall plugin rules' -j CNI-FORWARD")
			cure(h, examine(h).only("warning", "rules-duplicated", "filter/FORWARD"))
		}
		dead := n.Add(h.Container("dead", 8081))
		dead.Die()
		d := examine(h)
		d.has("warning", "rules-stale")
		cure(h, d.has("warning", "leftovers", "attachment of dead on apps ["+dead.IP()+"]"))
		answers(h, 8080, c)
	})
}

func TestDoctorOnTheHost(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Connect()
		n := h.Network("apps", `"subnets": ["10.5.0.0/28"]`)
		c := n.Add(h.Container("web", 8080))

		h.Sysctl("net/ipv4/ip_forward", "0")
		cure(h, examine(h).only("error", "sysctl-wrong", "ip_forward"))
		h.Sysctl("net/ipv4/conf/uplink0/forwarding", "0")
		h.LAN.Misses(lab.HostV4, 8080)
		cure(h, examine(h).only("error", "sysctl-wrong", "uplink0/forwarding"))
		h.Sh("ip link set nomad-cni0 down")
		cure(h, examine(h).only("error", "link-wrong", "nomad-cni0 is down"))
		h.Sh("rm " + leases + "apps/" + c.IP())
		cure(h, examine(h).only("warning", "lease-lost", c.IP()))
		answers(h, 8080, c)

		for i := 3; i <= 13; i++ {
			h.Write(fmt.Sprintf("%sapps/10.5.0.%d", leases, i), fmt.Sprintf("gone%d\r\neth0", i), 0o600)
		}
		examine(h).has("warning", "pool-full", "12 of the 13 addresses in 10.5.0.0/28")
		h.Write(leases+"apps/10.5.0.14", "gone\r\neth0", 0o600)
		cure(h, examine(h).has("error", "pool-full", "13 of the 13"))

		h.Sh("ip route add 10.0.0.0/8 via " + lab.RouterV4)
		examine(h).only("warning", "subnet-overlap", "10.0.0.0/8 on uplink0")
		h.Sh("ip route del 10.0.0.0/8; ip route add 10.5.0.0/29 via " + lab.RouterV4)
		examine(h).has("error", "subnet-overlap", "10.5.0.0/29 on uplink0")
		h.Sh("ip route del 10.5.0.0/29; ip link set uplink0 mtu 1400")
		cure(h, examine(h).only("warning", "mtu-too-high", "1500 is above the 1400 of uplink0", "init"))
		equal(h, "the bridge's MTU", h.Sh("cat /sys/class/net/nomad-cni0/mtu"), "1400\n")
		h.Sh("ip link set uplink0 mtu 1500")
		jumbo := h.Network("jumbo", delegates(bridge("jumbo0", "10.6.0.0/24", `"mtu": 9000`), portmap))
		examine(h).only("warning", "mtu-too-high", "9000 is above the 1500", `"mtu": 1500`)
		h.Must(os.Remove(jumbo.File))

		// A bridge without ports has no speed, like many a tunnel.
		h.Sh("ip link add overlay0 up type bridge; ip route replace default dev overlay0")
		h.Write("/run/nomad.d/client.hcl", "client {\n  # network_speed = 1\n}\n", 0o644)
		examine(h).only("warning", "link-speed", "overlay0 reports no speed", "network_speed")
		h.Write("/run/nomad.d/client.hcl", "client {\n  network_speed = 1000\n}\n", 0o644)
		healthy(h)
		h.Sh("ip route replace default via " + lab.RouterV4)
		h.Write("/run/nomad.d/client.hcl", `client { network_interface = "overlay0" }`, 0o644)
		examine(h).only("warning", "link-speed", "overlay0")
	})
}

func TestDoctorOnRecords(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		n := h.Network("apps")
		c := h.Container("web")
		c.Mappings = lab.Ports("203.0.113.9", 8080)
		n.Add(c)
		examine(h).only("warning", "stored-warning", "until the host has the address 203.0.113.9", "container web", "change hostIP")
		n.Del(c)

		c = n.Add(h.Container("plain"))
		c.Sh("ip addr flush dev eth0")
		examine(h).only("error", "container-broken", "lost its address "+c.IP())
		h.Write(recordPath(c), "{", 0o600)
		examine(h).has("warning", "record-damaged", "plain@eth0")

		h.Network("broken", `"backend": "iptables"`, `"bridge": "b0"`, `"subnets": ["10.9.0.0/24"]`).Add(h.Container("other"))
		h.Hide("iptables")
		examine(h).has("error", "check-failed", "iptables")
	})
}

func TestDoctorFollowsAPort(t *testing.T) {
	onOneBackend(t, lab.IPTablesLegacy, func(h *lab.Host) {
		n := h.Network("apps")
		web, idle := n.Add(h.Container("web", 8080)), n.Add(h.Container("idle", 8081))
		stock := wholeStockChain(h, "stock").Add(h.Container("stock", 8082))
		// A task that outlives its namespace's path.
		task := web.Command("sleep", "60")
		h.Start(task)
		h.Eventually(func() error {
			_, err := h.Try(fmt.Sprintf("grep -q sleep /proc/%d/comm", task.Process.Pid))
			return err
		})
		web.Unmount()
		for port, c := range map[string]*lab.Container{"8080": web, "8082": stock} {
			d := examine(h, "--port", port)
			equal(h, "paths", fmt.Sprint(d.Paths, d.Findings), fmt.Sprintf("[{tcp %s:80 %s yes} {udp %[1]s:80 %[2]s yes}] []", c.IP(), c.ID))
		}
		contains(h, squeezed(operate(h, "doctor", "-p", "8080")), "0.0.0.0:8080/tcp "+web.IP()+":80 apps - web anyone yes")

		idle.StopServing()
		idle.Serve(3000)
		examine(h, "--port", "8081").only("error", "no-listener", "nothing listens on "+idle.IP()+":80", "0.0.0.0:3000/tcp")
		local := listenTCP(h, idle, "127.0.0.1:80")
		examine(h, "--port", "8081").only("error", "no-listener", "0.0.0.0:80 instead of 127.0.0.1:80")
		h.Must(local.Close())

		examine(h, "--port", "80").only("error", "port-unmapped", "whose host port is 8080")
		h.Serve(9000)
		contains(h, squeezed(operate(h, "doctor", "--port", "9000")), "0.0.0.0:9000/tcp 0.0.0.0:9000 - - (the host) anyone yes")
		idle.Die()
		examine(h, "--port", "8081").has("error", "port-unmapped", "container idle on network apps had it, and is dead")
	})
}
