package integration

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/test/lab"
)

// onOneBackend is for behaviour that does not depend on the backend.
func onOneBackend(t *testing.T, firewall lab.Firewall, body func(h *lab.Host)) {
	t.Helper()
	if lab.Isolate(t) {
		body(lab.NewHost(t, firewall))
	}
}

// operated is the outcome of an operator command.
type operated struct {
	h              *lab.Host
	stdout, stderr string
	status         int
}

func operatorCmd(h *lab.Host, args ...string) *exec.Cmd {
	cmd := h.Command(append([]string{lab.Binary()}, args...)...)
	cmd.Env = append(os.Environ(), "NETCONFPATH="+lab.ConfDir, "CNI_PATH="+strings.Join(h.Path, ":"), "TERM=xterm", "NO_COLOR=")
	return cmd
}

func tryOperate(h *lab.Host, args ...string) operated {
	h.T.Helper()
	var stdout, stderr strings.Builder
	cmd := operatorCmd(h, args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		h.T.Fatal(err)
	}
	return operated{h, stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// exits fails the test unless the command had this status, and said each phrase.
func (o operated) exits(status int, phrases ...string) string {
	o.h.T.Helper()
	if o.status != status {
		o.h.T.Fatalf("exit status %d, want %d:\n%s%s", o.status, status, o.stdout, o.stderr)
	}
	contains(o.h, o.stdout+o.stderr, phrases...)
	return o.stdout
}

// operate runs a command that must succeed, and returns its output.
func operate(h *lab.Host, args ...string) string {
	h.T.Helper()
	return tryOperate(h, args...).exits(0)
}

// squeezed makes a table's columns one space apart.
func squeezed(table string) string { return regexp.MustCompile(` +`).ReplaceAllString(table, " ") }

// stateFiles lists the state directory with every file's time of change.
func stateFiles(h *lab.Host) string {
	return h.Sh(`[ ! -e ` + lab.StateDir + ` ] || find ` + lab.StateDir + ` -printf '%p %C@\n' | sort`)
}

// readOnly fails the test if f changes the host or writes to the state directory.
func readOnly(h *lab.Host, f func()) {
	h.T.Helper()
	before, files := h.Snapshot(), stateFiles(h)
	f()
	h.Must(before.Diff(h.Snapshot()))
	equal(h, "the state directory", stateFiles(h), files)
}

// builtInNomad is what Nomad runs for mode = "bridge". It has no file.
func builtInNomad(h *lab.Host, bridgeName, subnet, dataDir string) *lab.Network {
	n := h.Conflist(fmt.Sprintf(`{"cniVersion": "0.4.0", "name": "nomad", "plugins": [{"type": "loopback"},
		{"type": "bridge", "bridge": %q, "ipMasq": true, "isGateway": true, "forceAddress": true, "hairpinMode": false,
		 "ipam": {"type": "host-local", "ranges": [[{"subnet": %q}]], "routes": [{"dst": "0.0.0.0/0"}], "dataDir": %q}},
		{"type": "firewall", "backend": "iptables", "iptablesAdminChainName": "NOMAD-ADMIN"},
		{"type": "portmap", "capabilities": {"portMappings": true}, "snat": true}]}`, bridgeName, subnet, dataDir))
	h.Must(os.Remove(n.File))
	return n
}

// wholeStockChain is a conflist of stock plugins alone, on 10.3.0.0/24.
func wholeStockChain(h *lab.Host, name string) *lab.Network {
	return stockNetwork(h, name, bridge(name+"0", "10.3.0.0/24"), `{"type": "firewall", "backend": "iptables"}`, portmap)
}

// interruptAdd leaves an ADD that was killed after its bridge plugin had run.
func interruptAdd(h *lab.Host, n *lab.Network, c *lab.Container) {
	h.T.Helper()
	defer h.Shadow("bridge", `real >/dev/null; kill -9 $PPID`)()
	if _, err := n.Call("ADD", c).Run(); err == nil {
		h.T.Fatal("the ADD was not killed")
	}
}

func TestCommandLine(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		line := operate(h)
		if !regexp.MustCompile(`^nomad-bridge-cni v\d+\.\d+\.\d+\S*\n$`).MatchString(line) {
			t.Errorf("with no arguments: %q", line)
		}
		equal(h, "version", operate(h, "version"), line)
		equal(h, "--version", operate(h, "--version"), line)
		for _, name := range []string{"init", "doctor", "list", "repair", "gc", "migrate", "version"} {
			contains(h, operate(h, name, "--help"), "Examples:", "  nomad-bridge-cni "+name, "--json")
			if name != "migrate" {
				out := operate(h, name, "--json")
				equal(h, name+" prints JSON", json.Valid([]byte(out)), true)
				lacks(h, out, "null")
			}
		}
		contains(h, operate(h, "completion", "bash"), "__start_nomad-bridge-cni")
		contains(h, operate(h, "__complete", "doc"), "doctor")

		readOnly(h, func() {
			tryOperate(h, "docter").exits(2, "doctor")
			tryOperate(h, "list", "--jsn").exits(2, "--jsn", "list --help")
			tryOperate(h, "completion", "tcsh").exits(2, "bash, zsh")
			equal(h, "findings", tryOperate(h, "doctor", "--timeout", "1ns").exits(1, "ran out"), "")
			tryOperate(h, "gc", "--dry-run", "--timeout", "1ns").exits(1, "ran out")
			tryOperate(h, "gc", "now").exits(2, `"now"`)
			tryOperate(h, "doctor", "--port", "65536").exits(2, "--port", "1 to 65535")
			tryOperate(h, "init", "--config-dir", "/run/nowhere").exits(2, "--config-dir", "/run/nowhere")
			tryOperate(h, "init", "--nomad-bridge-subnet", "10.0.0.1/8").exits(2, "--nomad-bridge-subnet", "10.0.0.0/8")
			tryOperate(h, "init", "--nomad-bridge-name", "a b").exits(2, "--nomad-bridge-name")
			tryOperate(h, "list", "--json", "--prometheus").exits(2, "choose one")
		})
		defer h.HoldLock(lab.HostLock)()
		tryOperate(h, "repair", "--timeout", "200ms").exits(3, "host lock")
		operate(h, "doctor")

		// A runtime's stray arguments must not turn a call into a command.
		call := h.Network("apps").Call("VERSION", nil).Cmd()
		call.Args = append(call.Args, "list")
		out, err := call.Output()
		h.Must(err)
		contains(h, string(out), "supportedVersions")
	})
}

func TestInit(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		n := h.Network("apps", dualStack)
		wholeStockChain(h, "other")
		contains(h, squeezed(operate(h, "init")), "module bridge - - ", "network apps "+h.Firewall.Backend()+" nomad-cni0 prepared")
		prepared := h.Snapshot()
		contains(h, strings.Join(prepared, "\n"), "addr nomad-cni0 172.26.80.1/20", "addr nomad-cni0 fd00:80::1/64")
		lacks(h, strings.Join(prepared, "\n"), "other0")
		equal(h, "forwarding", h.Sh("cd /proc/sys/net; cat ipv4/ip_forward ipv6/conf/all/forwarding"), "1\n1\n")
		contains(h, squeezed(operate(h, "init")), "nomad-cni0 ready")
		h.Unchanged(prepared)

		flush(h)
		h.Sh("ip link del nomad-cni0")
		contains(h, squeezed(operate(h, "init")), "nomad-cni0 mended")
		h.Unchanged(prepared)

		c := n.Add(h.Container("web", 8080))
		running := h.Snapshot()
		contains(h, squeezed(operate(h, "init")), "nomad-cni0 ready")
		h.Unchanged(running)
		answers(h, 8080, c)
	})
}

func TestInitGoesOnPastBadConflists(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Write(lab.ConfDir+"/0.conflist", "{\n  nonsense", 0o644)
		h.Network("a")
		h.Network("b", `"bridge": "twin0"`)
		h.Network("c", `"bridge": "fine0"`, `"subnets": ["10.7.0.0/24"]`)
		for range 2 {
			tryOperate(h, "init").exits(1, "0.conflist:2:3", "network b: subnet 172.26.80.0/20")
			links := h.Sh("ip -o link")
			contains(h, links, "nomad-cni0", "fine0")
			lacks(h, links, "twin0")
		}
		h.Write("/run/elsewhere/d.conflist", `{"cniVersion": "1.0.0", "name": "d", "plugins": [{"type": "nomad-bridge-cni", "bridge": "d0", "subnets": ["10.8.0.0/24"]}]}`, 0o644)
		contains(h, operate(h, "init", "--config-dir", "/run/elsewhere"), "d0")
	})
}

func TestInitLeavesStockNothingToCreate(t *testing.T) {
	for _, c := range []struct {
		firewall       lab.Firewall
		bridge, subnet string
		flags          []string
	}{
		{lab.IPTablesNFT, "nomad", "172.26.64.0/20", []string{"--nomad-bridge"}},
		{lab.IPTablesLegacy, "jobs0", "10.9.0.0/24", []string{"--nomad-bridge", "--nomad-bridge-name", "jobs0", "--nomad-bridge-subnet", "10.9.0.0/24"}},
	} {
		t.Run(c.bridge, func(t *testing.T) {
			onOneBackend(t, c.firewall, func(h *lab.Host) {
				n := builtInNomad(h, c.bridge, c.subnet, "/var/run/cni")
				operate(h, append([]string{"init"}, c.flags...)...)
				shared := func() string {
					return h.Sh(`cd /proc/sys/net; cat ipv4/ip_forward ipv4/conf/` + c.bridge + `/route_localnet ipv6/conf/` + c.bridge + `/accept_ra
						cd /sys/class/net/` + c.bridge + `; cat ifindex address mtu`)
				}
				prepared, settings := h.Snapshot(), shared()
				// A stock DEL removes only the container's own things, so whatever
				// its ADD had to create would show.
				first := n.Add(h.Container("first", 8080))
				answers(h, 8080, first)
				equal(h, "the bridge and the sysctls", shared(), settings)
				healthy(h)
				n.Del(first)
				h.Unchanged(prepared)

				containers := make([]*lab.Container, 4)
				for i := range containers {
					containers[i] = h.Container("c"+strconv.Itoa(i), 8000+i)
				}
				together(h, len(containers), func(i int) error { return n.TryAdd(containers[i]) })
				noDuplicateRules(h)
				answers(h, 8003, containers[3])
			})
		})
	}
}

func TestVMAloneInitLoadsModules(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		// Modules belong to the whole machine, so only the VM's are ever unloaded.
		if os.Getenv("LAB_VM") == "" {
			h.Need("a bridge module that a test may unload", errors.ErrUnsupported)
		}
		// Earlier tests have loaded modules that depend on the bridge's.
		const unload = "modprobe -r $(ls /sys/module/bridge/holders 2>/dev/null) bridge macvlan"
		h.Eventually(func() error { _, err := h.Try(unload); return err })
		loaded := func() string { return h.Sh("cut -d' ' -f1 /proc/modules") }
		examine(h).has("warning", "module-missing", "bridge module is not loaded", "nomad-bridge-cni init")
		lacks(h, loaded(), "bridge\n", "br_netfilter\n", "macvlan\n")

		// With no network to create, nothing but init itself can load them.
		contains(h, squeezed(operate(h, "init")), "module bridge - - loaded")
		contains(h, loaded(), "bridge\n")
		h.Sh("test -d /sys/module/bridge") // where Nomad's fingerprint looks
		lacks(h, loaded(), "macvlan\n", "br_netfilter\n")

		// br_netfilter slows every bridge down, so only a network that needs it gets it.
		h.WritePolicy(`{"version": 1}`)
		h.Network("lan", lab.PolicyKey)
		contains(h, squeezed(operate(h, "init")), "module br_netfilter - - loaded")
		contains(h, loaded(), "br_netfilter\n")

		h.Network("lan", `"hostAccess": {}`, delegates(`{"type": "macvlan", "master": "lo", `+lanIPAM4+`}`, portmap))
		h.Sh("mount -t tmpfs none /lib/modules")
		examine(h).has("error", "module-missing", "no macvlan module")
		tryOperate(h, "init").exits(1, "modprobe macvlan")
		h.Sh("umount /lib/modules")
		contains(h, squeezed(operate(h, "init", "--nomad-bridge")), "module bridge - - present", "module macvlan - - loaded", "nomad prepared")
		contains(h, loaded(), "macvlan\n")
		healthy(h)
	})
}

func TestList(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		n := h.Network("apps", `"subnets": ["10.5.0.0/28"]`)
		web, odd := h.Container("web", 8080), h.Container("odd")
		web.Args = [][2]string{{"NOMAD_NAMESPACE", "prod"}, {"NOMAD_JOB_ID", "shop"}, {"NOMAD_ALLOC_ID", "5f2e"}}
		const oddJob = "a\x1b[2J\"b\\\nc\td"
		odd.Args = [][2]string{{"NOMAD_JOB_ID", oddJob}}
		n.Add(web)
		n.Add(odd)
		n.Add(h.Container("dead", 8081)).Die()
		h.Sysctl("net/ipv4/ip_forward", "0")

		readOnly(h, func() {
			equal(h, "table", operate(h, "list"), ""+
				"NETWORK  NAMESPACE  JOB                ALLOCATION  ADDRESS   PORTS             OWNER\n"+
				"apps     prod       shop               5f2e        10.5.0.2  8080->80/tcp+udp  alive\n"+
				`apps     -          a\x1b[2J"b\\nc\td  `+"odd         10.5.0.3  -                 alive\n"+
				"apps     -          -                  dead        10.5.0.4  8081->80/tcp+udp  dead\n")
			var doc struct {
				Attachments []struct {
					Job, Address, Owner string
					Ports               []struct{ HostPort int }
				}
			}
			h.Must(json.Unmarshal([]byte(operate(h, "list", "--json")), &doc))
			equal(h, "JSON", fmt.Sprint(doc.Attachments), "[{shop 10.5.0.2 alive [{8080} {8080}]} {"+oddJob+" 10.5.0.3 alive []} { 10.5.0.4 dead [{8081} {8081}]}]")

			metrics := operate(h, "list", "--prometheus")
			contains(h, metrics,
				`nomad_bridge_cni_pool_addresses{network="apps",subnet="10.5.0.0/28"} 13`+"\n",
				`nomad_bridge_cni_pool_leased_addresses{network="apps",subnet="10.5.0.0/28"} 3`+"\n",
				`nomad_bridge_cni_attachments{network="apps",owner="alive"} 2`+"\n",
				`nomad_bridge_cni_attachments{network="apps",owner="dead"} 1`+"\n",
				`nomad_job="a\\x1b[2J\"b\\\\nc\\td"} 1`+"\n",
				`nomad_bridge_cni_drift{kind="sysctl"} 1`+"\n", `nomad_bridge_cni_drift{kind="missing"} 0`+"\n")
			h.Must(os.Mkdir("/run/textfile", 0o755))
			operate(h, "list", "--prometheus", "--output", "/run/textfile/cni.prom")
			equal(h, "the file", h.Sh("cd /run/textfile; ls -A; stat -c %a cni.prom; cat cni.prom"), "cni.prom\n644\n"+metrics)
		})
		contains(h, onTerminal(h, operatorCmd(h, "list")), "\x1b[32malive\x1b[0m", "\x1b[31mdead\x1b[0m")
		monochrome := operatorCmd(h, "list")
		monochrome.Env = append(monochrome.Env, "NO_COLOR=1")
		lacks(h, onTerminal(h, monochrome), "\x1b")
	})
}

func onTerminal(h *lab.Host, cmd *exec.Cmd) string {
	h.T.Helper()
	h.Must(os.MkdirAll("/run/pts", 0o755))
	h.Must(syscall.Mount("devpts", "/run/pts", "devpts", 0, "newinstance,ptmxmode=600"))
	master, err := os.OpenFile("/run/pts/ptmx", os.O_RDWR|syscall.O_NOCTTY, 0)
	h.Must(err)
	defer master.Close()
	h.Must(unix.IoctlSetPointerInt(int(master.Fd()), unix.TIOCSPTLCK, 0))
	terminal, err := os.OpenFile("/run/pts/0", os.O_WRONLY|syscall.O_NOCTTY, 0)
	h.Must(err)
	cmd.Stdout = terminal
	h.Must(errors.Join(cmd.Run(), terminal.Close()))
	var out strings.Builder
	_, _ = master.WriteTo(&out) // a closed terminal ends with EIO
	return out.String()
}

func TestRepairCommand(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		n := h.Network("apps")
		c := n.Add(h.Container("web", 8080))
		whole := h.Snapshot()
		equal(h, "on a sound host", operate(h, "repair"), "Nothing to mend.\n")

		half := h.Container("half", 8081)
		interruptAdd(h, n, half)
		flush(h)
		h.Sh("ip link del nomad-cni0; rm " + leases + "apps/" + c.IP())
		h.Sysctl("net/ipv4/ip_forward", "0")
		h.Misses(localhost, 8080)
		problems := []string{"missing ", "link bridge nomad-cni0 is missing", "sysctl net/ipv4/ip_forward", "lost its lease of " + c.IP(), "unfinished a call for container half"}
		readOnly(h, func() { contains(h, squeezed(operate(h, "repair", "--dry-run")), append(problems, "Would mend")...) })
		contains(h, squeezed(operate(h, "repair")), append(problems, "Mended")...)
		h.Unchanged(whole)
		answers(h, 8080, c)
		bare(h, half)
		equal(h, "afterwards", operate(h, "repair", "--dry-run"), "Nothing to mend.\n")
	})
}

// leftoversOf runs gc, and returns a line for each thing that it names.
func leftoversOf(h *lab.Host, args ...string) string {
	h.T.Helper()
	var doc struct {
		Leftovers []struct{ Kind, Network, ContainerID string }
	}
	h.Must(json.Unmarshal([]byte(operate(h, append([]string{"gc", "--json"}, args...)...)), &doc))
	var lines []string
	for _, left := range doc.Leftovers {
		lines = append(lines, strings.Join(strings.Fields(left.Kind+" "+left.Network+" "+left.ContainerID), " "))
	}
	slices.Sort(lines)
	return strings.Join(lines, "\n")
}

func TestGCCommand(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		n := h.Network("apps")
		running, pathless, garbled := n.Add(h.Container("running", 8080)), n.Add(h.Container("pathless", 8081)), n.Add(h.Container("garbled", 8082))
		pathless.Unmount()
		garbled.Unmount()
		clean := h.Snapshot()

		dead, lost := n.Add(h.Container("dead", 8083)), n.Add(h.Container("lost", 8084))
		interruptAdd(h, n, h.Container("half"))
		dead.Die()
		lost.Die()
		h.Write(recordPath(lost), "{", 0o600)
		h.Write(recordPath(garbled), "{", 0o600)
		h.Write(lab.StateDir+"/locks/killed@eth0", "", 0o600)
		want := "attachment apps dead\ndamaged-record lost\nlease apps lost\nlock killed\n"
		if h.Firewall != lab.NFTables {
			want += "rules apps lost\n"
		}
		want += "unfinished apps half"
		readOnly(h, func() { equal(h, "dry run", leftoversOf(h, "--dry-run"), want) })
		equal(h, "removed", leftoversOf(h), want)
		h.Unchanged(clean)
		for i, c := range []*lab.Container{running, pathless, garbled} {
			answers(h, 8080+i, c)
		}
		equal(h, "afterwards", operate(h, "gc"), "Nothing to remove.\n")
	})
}

func TestGCCommandRemovesAnUnusedHostLink(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Connect()
		n := h.Network("lan", `"hostAccess": {}`, delegates(`{"type": "macvlan", `+lanIPAM4+`}`, portmap))
		clean := h.Baseline(n)
		c := n.Add(h.Container("lost", 8080))
		h.Write(recordPath(c), "{", 0o600)
		equal(h, "while it runs", leftoversOf(h), "")
		answers(h, 8080, c)
		c.Die()
		const want = "damaged-record lost\nhost-link lan\nlease lan lost"
		readOnly(h, func() { equal(h, "dry run", leftoversOf(h, "-n"), want) })
		equal(h, "removed", leftoversOf(h), want)
		h.Unchanged(clean)
	})
}

func TestGCCommandAfterStock(t *testing.T) {
	onOneBackend(t, lab.IPTablesLegacy, func(h *lab.Host) {
		own := wholeStockChain(h, "own")
		recent, older := builtInNomad(h, "nomad", "172.26.64.0/20", "/var/run/cni"), builtInNomad(h, "nomad1", "10.4.0.0/24", "/var/lib/cni/networks")
		survivors := []*lab.Container{own.Add(h.Container("a", 8080)), recent.Add(h.Container("b", 8081)), older.Add(h.Container("c", 8082))}
		survivors[0].Unmount()
		own.Add(h.Container("vm", 8090)).Sh("ip addr flush dev eth0") // as when the address moves into a virtual machine
		clean := h.Snapshot()
		own.Add(h.Container("d", 8083)).Die()
		recent.Add(h.Container("e", 8084)).Die()
		older.Add(h.Container("f")).Die()
		// What the firewall plugin leaves after a DEL without prevResult.
		h.Sh(`iptables -A CNI-FORWARD -d 10.3.0.99 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT; iptables -A CNI-FORWARD -s 10.3.0.99 -j ACCEPT`)

		const want = "lease nomad e\nlease nomad f\nlease own d\nrules\nrules nomad e\nrules nomad f\nrules own d"
		readOnly(h, func() { equal(h, "dry run", leftoversOf(h, "-n"), want) })
		contains(h, squeezed(operate(h, "gc")), "lease own d 10.3.0.4", "rules - - 10.3.0.99", "Removed 7 leftovers.")
		h.Unchanged(clean)
		for i, c := range survivors {
			answers(h, 8080+i, c)
		}
	})
}
