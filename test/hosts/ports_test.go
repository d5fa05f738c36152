package hosts

import (
	"fmt"
	"testing"

	"nomad-bridge-cni/test/lab"
)

func TestDockerOwnsItsPorts(t *testing.T) {
	const codePortTaken = 102
	for _, proxy := range []bool{true, false} {
		t.Run(fmt.Sprint("proxy=", proxy), func(t *testing.T) {
			both(t, func(h *host) {
				d := h.startDocker(fmt.Sprint("--userland-proxy=", proxy))
				d.container("theirs", publish(9000)...)
				n, c := h.Network("apps"), h.Container("ours", 9000)
				h.Refused(n.TryAdd(c), codePortTaken, "9000/tcp", "Docker's -p")
				c.Mappings = c.Mappings[1:]
				h.Refused(n.TryAdd(c), codePortTaken, "9000/udp")
				h.LAN.Reaches(lab.HostV4, 9000, "theirs")

				c.Mappings = lab.Ports("", 9000)
				h.Network("apps", `"portConflict": "newest"`).Add(c)
				contains(h, h.operate("list", "--json"), "host port 9000/tcp is in use")
				contains(h, h.finds("port-contested").Cause, "Docker's -p has host port 9000 too")
				h.run("docker", "rm", "--force", "theirs")
				h.LAN.Reaches(lab.HostV4, 9000, "ours")
				equal(h, "findings", len(h.doctor()), 0)
			})
		})
	}
}

// conmon has a container's ports bound when `network reload` and `network connect` call ADD.
func TestPodmanReservesItsPorts(t *testing.T) {
	both(t, func(h *host) {
		p := h.setUpPodman("/opt/cni/bin")
		n := h.Network("apps", `"portConflict": "refuse"`, `"capabilities": {"portMappings": true, "ips": true}`)
		h.Write("/etc/cni/net.d/apps.conflist", string(n.List.Bytes), 0o644)
		c := p.container("web", append(publish(8080), "--network", "apps")...)
		contains(h, h.run("ss", "-Hltnp", "sport = :8080"), "conmon")
		h.run("podman", "network", "reload", "web")
		h.LAN.Reaches(lab.HostV4, 8080, "web")
		if findings := h.doctor("--probe"); len(findings) > 0 {
			h.T.Errorf("findings: %+v", findings)
		}
		p.remove(c)
	})
}

// Docker's isolation keeps an internal network's containers from mapped ports.
func TestDoctorSeesDockersIsolation(t *testing.T) {
	both(t, func(h *host) {
		d := h.startDocker()
		h.run("docker", "network", "create", "--internal", "--subnet", "172.30.0.0/24", "private")
		sealed, open := d.container("sealed", "--network", "private"), d.container("open")
		h.Network("apps").Add(h.Container("web", 8080))
		open.Reaches(lab.HostV4, 8080, "web")
		sealed.Misses("172.30.0.1", 8080)
		equal(h, "findings", len(h.doctor("--probe")), 0)
		contains(h, h.finds("port-blocked", "--port", "8080").Cause, "DOCKER-ISOLATION", "(Docker) isolates br-")
	})
}
