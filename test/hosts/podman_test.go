package hosts

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

// podmanConflist is podman's default network, as the distribution ships it.
func podmanConflist() string {
	return filepath.Join(lab.Root(), "build/hosts/etc/cni/net.d/87-podman-bridge.conflist")
}

// podman is a host on which podman uses CNI.
type podman struct{ *host }

func (h *host) setUpPodman(pluginDirs ...string) podman {
	h.T.Helper()
	// The sandbox's cgroup subtree may have no controllers.
	h.Write("/run/lab/bin/crun", "#!/bin/sh\nexec /usr/bin/crun --cgroup-manager=disabled \"$@\"\n", 0o755)
	h.Write("/etc/containers/containers.conf", `
[containers]
cgroups = "disabled"
default_ulimits = []
log_driver = "k8s-file"
[network]
network_backend = "cni"
cni_plugin_dirs = ["`+strings.Join(pluginDirs, `", "`)+`"]
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "crun"
[engine.runtimes]
crun = ["/run/lab/bin/crun"]
`, 0o644)
	h.Write("/etc/containers/storage.conf", `
[storage]
driver = "vfs"
runroot = "/run/containers/storage"
graphroot = "/var/lib/containers/storage"
`, 0o644)
	h.T.Setenv("NETCONFPATH", "/etc/cni/net.d")
	return podman{h}
}

// migrate wraps a stock conflist, and puts it in podman's directory.
func (p podman) migrate(file string) {
	p.T.Helper()
	p.Write(filepath.Join("/etc/cni/net.d", filepath.Base(file)), string(p.Conflist(p.operate("migrate", file)).List.Bytes), 0o644)
}

// container runs one with further flags for `podman run`. It answers with its name.
func (p podman) container(name string, flags ...string) *lab.Netns {
	p.T.Helper()
	p.run(append(append(append([]string{"podman", "run", "--detach", "--name", name}, flags...), "--rootfs", rootfs), idle...)...)
	return p.serveIn(name, p.run("podman", "inspect", "--format", "{{.State.Pid}}", name))
}

func (p podman) remove(containers ...*lab.Netns) {
	p.T.Helper()
	for _, c := range containers {
		c.StopServing()
		p.run("podman", "rm", "--force", "--time", "0", c.Name)
	}
}

// servesPorts covers the calls for which podman rewrites a conflist's capabilities.
func (p podman) servesPorts() {
	p.T.Helper()
	plain := p.container("plain", publish(8080)...)
	fixed := p.container("fixed", append(publish(8081), "--ip", "10.88.0.9")...)
	for _, when := range []string{"as started", "after network reload"} {
		p.T.Log(when)
		equal(p.host, "containers on record", strings.Count(p.operate("list", "--json"), `"alive"`), 2)
		for port, name := range map[int]string{8080: "plain", 8081: "fixed"} {
			p.LAN.Reaches(lab.HostV4, port, name)
			p.Reaches("127.0.0.1", port, name)
		}
		plain.Reaches("10.88.0.9", lab.Port, "fixed")
		fixed.Reaches(lab.FarV4, lab.Port, "far")
		p.LAN.Misses(lab.HostV4, lab.Port)
		p.healthy()
		p.run("podman", "network", "reload", "--all")
	}
	p.remove(plain, fixed)
	p.LAN.Misses(lab.HostV4, 8080)
	agent.AwaitNoContainer(p.Host)
}

func TestPodmanOnAMigratedNetwork(t *testing.T) {
	both(t, func(h *host) {
		p := h.setUpPodman("/opt/cni/bin")
		p.migrate(podmanConflist())
		p.servesPorts()
	})
}

// podman cannot see into a wrapped conflist, so only the drop-in leaves its own view whole.
func TestPodmanByDropIn(t *testing.T) {
	both(t, func(h *host) {
		p := h.setUpPodman(h.installDropIn()...)
		stock, err := os.ReadFile(podmanConflist())
		h.Must(err)
		h.Write("/etc/cni/net.d/87-podman-bridge.conflist", string(stock), 0o644)
		contains(h, h.run("podman", "network", "inspect", "podman"), "10.88.0.0/16")
		p.servesPorts()
	})
}

// podman sends a container's mappings to each of its networks.
func TestPodmanContainerOnTwoNetworks(t *testing.T) {
	both(t, func(h *host) {
		p := h.setUpPodman("/opt/cni/bin")
		for i, name := range []string{"one", "two"} {
			network := h.Network(name, `"portConflict": "refuse"`, fmt.Sprintf(`"bridge": %q, "subnets": ["10.%d.0.0/24"]`, name, 90+i))
			h.Write("/etc/cni/net.d/"+name+".conflist", string(network.List.Bytes), 0o644)
		}
		c := p.container("twice", append(publish(8080), "--network", "one,two")...)
		h.LAN.Reaches(lab.HostV4, 8080, "twice")
		h.Reaches("127.0.0.1", 8080, "twice")
		h.healthy()
		p.remove(c)
		agent.AwaitNoContainer(h.Host)
	})
}
