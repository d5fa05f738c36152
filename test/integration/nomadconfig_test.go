package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"nomad-bridge-cni/test/lab"
)

const (
	clientFile = "/etc/nomad.d/client.hcl"
	// brokenClient lacks the quotes of a value. brokenPlace is where it does.
	brokenClient = "client {\n  cni_config_dir = net.d\n}\n"
	brokenPlace  = clientFile + ":2:20"
)

// ownClient gives the sandbox a Nomad client whose directories are the lab's, with further
// lines in its block. It returns the file's text.
func ownClient(h *lab.Host, lines ...string) string {
	h.PrivateEtc()
	h.Sh("rm -f /etc/nomad.d /etc/cni") // links to the machine's own
	for _, variable := range []string{"NETCONFPATH", "CNI_PATH", "DOCKER_HOST", "NOMAD_CONFIG_PATH"} {
		h.Must(os.Unsetenv(variable))
	}
	text := fmt.Sprintf("client {\n  cni_path = %q\n  cni_config_dir = %q\n  network_speed = 1000\n%s\n}\n",
		strings.Join(h.Path, "/:"), lab.ConfDir+"/", strings.Join(lines, "\n"))
	h.Write(clientFile, text, 0o644)
	return text
}

// runUntold runs one of our programs without NETCONFPATH and CNI_PATH.
func runUntold(h *lab.Host, program string, args ...string) operated {
	h.T.Helper()
	var stdout, stderr strings.Builder
	cmd := h.Command(append([]string{filepath.Join(lab.BinDir(), program)}, args...)...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := cmd.Run()
	if cmd.ProcessState == nil {
		h.T.Fatal(err)
	}
	return operated{h, stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

func operateUntold(h *lab.Host, args ...string) operated {
	h.T.Helper()
	return runUntold(h, "nomad-bridge-cni", args...)
}

// leakStockLease leaves a lease that only the network's conflist leads to, and returns its file.
func leakStockLease(h *lab.Host, id string) string {
	c := stockNetwork(h, "stock", bridge("stock0", "10.7.0.0/24")).Add(h.Container(id))
	c.Die()
	lease := "/var/lib/cni/networks/stock/" + c.IP()
	h.Sh("touch -d '1 hour ago' " + lease)
	return lease
}

func isGone(path string) error {
	_, err := os.Stat(path)
	if !os.IsNotExist(err) {
		return fmt.Errorf("%s is still there", path)
	}
	return nil
}

func TestCommandsFollowNomadConfig(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Connect()
		ownClient(h, `bridge_network_name = "jobs0"`, `bridge_network_subnet = "10.9.0.0/20"`, `bridge_network_subnet_ipv6 = "fd00:9::/80"`)
		h.WritePolicy(`{"version": 1, "isolateNamespaces": true}`)
		h.Network("apps", lab.PolicyKey)

		operateUntold(h, "policy", "apply").exits(0, lab.PolicyFile, "apps")
		operateUntold(h, "init", "--nomad-bridge").exits(0, "apps", "jobs0")
		contains(h, h.Sh("ip addr show jobs0"), "10.9.0.1/20", "fd00:9::1/80")
		operateUntold(h, "doctor").exits(0, "policy-unchecked", "data_dir")
		h.Write(filepath.Join(filepath.Dir(clientFile), "data.hcl"), `data_dir = "/run/lab/nomad"`, 0o644)
		h.Sh("mkdir -p /run/lab/nomad/alloc")
		operateUntold(h, "doctor").exits(0, "No problems (1 conflist")
		operateUntold(h, "list", "--prometheus").exits(0, `network="apps"`)

		lease := leakStockLease(h, "dead")
		operateUntold(h, "gc").exits(0, "dead")
		h.Must(isGone(lease))

		line := fmt.Sprintf("cni_path = %q", dropInDir+":"+strings.Join(h.Path, ":"))
		operateUntold(h, "drop-in", "install", dropInDir).exits(0, line)
		h.Write("/etc/nomad.d/drop-in.hcl", "client { "+strings.Replace(line, ":", "/:", 1)+" }", 0o644)
		operateUntold(h, "drop-in", "install", dropInDir).exits(0, line)
		operateUntold(h, "doctor").exits(0, "is in effect")

		operateUntold(h, "init", "--nomad-bridge-name", "other0").exits(0, "other0")
		contains(h, h.Sh("ip addr show other0"), "10.9.0.1/20")
		h.Write("/etc/nomad.d/subnet.json", `{"client": {"bridge_network_subnet": "10.9.0.0"}}`, 0o644)
		operateUntold(h, "init", "--nomad-bridge").exits(2, "Nomad's bridge_network_subnet", "not an IPv4 subnet")
	})
}

func TestNomadConfigInSeveralPlaces(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		ownClient(h)
		h.Sh("mv /etc/nomad.d '/run/nomad conf'")
		h.Write("/run/first.conf", `client { cni_config_dir = "/run/nowhere" }`, 0o644)
		flags := []string{"--nomad-config", "/run/first.conf", "--nomad-config", "/run/nomad conf"}

		// A fix works in a shell that has none of doctor's flags.
		lease := leakStockLease(h, "dead")
		report := operateUntold(h, append(flags, "doctor")...).exits(0, "leftovers")
		_, finding, _ := strings.Cut(report, "leftovers")
		_, fix, _ := strings.Cut(finding, "fix: ")
		fix, _, _ = strings.Cut(fix, "\n")
		h.Sh(fix)
		h.Must(isGone(lease))

		// Each program shows which conflist it has read by what it says of it.
		h.Write(lab.ConfDir+"/broken.conflist", "{", 0o644)
		for _, command := range [][]string{{"nomad-bridge-cni", "doctor"}, {"nomad-bridge-agent", "nodes"}, {"nomad-bridge-agent", "release", "a"}, {"nomad-cluster-ipam", "list"}} {
			runUntold(h, command[0], append(command[1:], flags...)...).exits(1, lab.ConfDir+"/broken.conflist")
			contains(h, runUntold(h, command[0], append(command[1:], "--nomad-config", "/run/missing")...).stderr, "--nomad-config", "/run/missing")
		}

		h.Must(os.Setenv("NOMAD_CONFIG_PATH", "/run/first.conf:/run/nomad conf"))
		operateUntold(h, "doctor").exits(1, "broken.conflist")
		h.Must(os.Setenv("NETCONFPATH", "/run/nowhere"))
		operateUntold(h, "doctor").exits(0, "0 conflists")
	})
}

func TestBrokenNomadConfigStopsNoRepair(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Connect()
		ownClient(h)
		c := h.Network("apps").Add(h.Container("web", 8080))
		lease := leakStockLease(h, "dead")
		h.Write(clientFile, brokenClient, 0o644)

		flush(h)
		operateUntold(h, "repair").exits(0, brokenPlace, "Mended")
		answers(h, 8080, c)
		operateUntold(h, "list", "--prometheus").exits(0, brokenPlace, `network="apps"`)
		operateUntold(h, "doctor").exits(1, "nomad-config-invalid in "+brokenPlace, "Unknown token", "nomad config validate /etc/nomad.d")
		for _, command := range []string{"gc", "policy apply", "init", "init --config-dir /run --nomad-bridge", "drop-in install " + dropInDir} {
			operateUntold(h, strings.Fields(command)...).exits(2, "cannot tell Nomad's", brokenPlace)
		}
		runUntold(h, "nomad-bridge-agent", "release", "a").exits(2, "cannot tell Nomad's", brokenPlace)
		runUntold(h, "nomad-cluster-ipam", "gc").exits(1, "cannot tell Nomad's", brokenPlace)
		h.Sh("test -e " + lease + " && test ! -e " + dropInDir)

		operateUntold(h, "gc", "--config-dir", lab.ConfDir).exits(0, "dead")
		h.Must(isGone(lease))
	})
}

func TestDockerEndpointFromNomadConfig(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Connect()
		ownClient(h)
		h.Write("/run/docker.hcl", `plugin "docker" { config { endpoint = "unix://`+fakeDockerSocket+`" } }`, 0o644)
		d := startFakeDocker(h)
		c := h.Container("placeholder", 8080)
		c.ID = "5f2e0c1a-0000-4000-8000-000000000001"
		h.Network("apps").Add(d.pause(c))
		c.Die()
		d.pause(c)
		flags := "--nomad-config /etc/nomad.d --nomad-config /run/docker.hcl"
		operateUntold(h, strings.Fields("doctor "+flags)...).exits(1, "allocation-cut-off", "repair "+flags)
		operateUntold(h, strings.Fields("repair "+flags)...).exits(0, "new, empty namespace")
		answers(h, 8080, c)

		// The broken file may name another daemon, so this one's "no such container" proves nothing.
		h.Write(clientFile, brokenClient, 0o644)
		c.Die()
		d.netns.Clear()
		operateUntold(h, strings.Fields("repair "+flags)...).exits(0)
		operateUntold(h, strings.Fields("gc --config-dir "+lab.ConfDir+" "+flags)...).exits(0, "Nothing to remove")
		d.pause(c)
		operateUntold(h, strings.Fields("repair "+flags)...).exits(0, "new, empty namespace")
		answers(h, 8080, c)
	})
}

func TestAgentFollowsNomadConfig(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Connect()
		client := ownClient(h)
		c := h.Network("apps").Add(h.Container("web", 8080))
		lease := leakStockLease(h, "first")
		h.Write(clientFile, brokenClient, 0o644)

		logFile, err := os.Create("/run/lab/untold.log")
		h.Must(err)
		defer logFile.Close()
		agent := h.Command(filepath.Join(lab.BinDir(), "nomad-bridge-agent"), "run", "--gc-delay", "0s", "--interval", "1h")
		agent.Stdout, agent.Stderr = logFile, logFile
		h.Start(agent)
		logs := func(phrase string) {
			h.T.Helper()
			h.Eventually(func() error { _, err := h.Try(fmt.Sprintf("grep -F %q %s", phrase, logFile.Name())); return err })
		}
		logs(brokenPlace)
		logs("collecting nothing")
		flush(h)
		h.Eventually(func() error { return h.LAN.Reach(lab.HostV4, 8080, c.Name) })
		h.Sh("test -e " + lease)

		h.Write(clientFile, client, 0o644)
		h.Must(agent.Process.Signal(syscall.SIGHUP))
		h.Eventually(func() error { return isGone(lease) })

		// Like a running Nomad, it now goes on with what it has read.
		lease = leakStockLease(h, "second")
		h.Write(clientFile, "\n"+brokenClient, 0o644)
		h.Must(agent.Process.Signal(syscall.SIGHUP))
		logs(clientFile + ":3:20")
		h.Eventually(func() error { return isGone(lease) })
	})
}

func TestCallsDoNotReadNomadConfig(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		ownClient(h)
		watcher, err := syscall.InotifyInit1(syscall.IN_NONBLOCK | syscall.IN_CLOEXEC)
		h.Must(err)
		defer syscall.Close(watcher)
		_, err = syscall.InotifyAddWatch(watcher, filepath.Dir(clientFile), syscall.IN_OPEN)
		h.Must(err)
		wasOpened := func() bool {
			size, _ := syscall.Read(watcher, make([]byte, 4096))
			return size > 0
		}

		n := h.Network("apps")
		c := n.Add(h.Container("web", 8080))
		n.Check(c)
		n.Del(c)
		for _, program := range []string{"nomad-bridge-cni", "nomad-bridge-agent", "nomad-cluster-ipam"} {
			runUntold(h, program).exits(0) // as Nomad asks for the version
		}
		equal(h, "opened by the calls", wasOpened(), false)
		operateUntold(h, "gc").exits(0)
		equal(h, "opened by gc", wasOpened(), true)
	})
}

func TestDoctorNamesAMistypedConflistDirectory(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Write("/run/nomad.d/client.hcl", `client { cni_config_dir = "/run/lab/net.dd" }`, 0o644)
		examine(h).only("warning", "nomad-config-invalid", "/run/lab/net.dd does not exist")
	})
}
