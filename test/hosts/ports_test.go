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
				n, c := h.Network("apps", `"portConflict": "refuse"`), h.Container("ours", 9000)
				h.Refused(n.TryAdd(c), codePortTaken, "9000/tcp", "Docker's -p")
				c.Mappings = c.Mappings[1:]
				h.Refused(n.TryAdd(c), codePortTaken, "9000/udp")
				h.LAN.Reaches(lab.HostV4, 9000, "theirs")

				c.Mappings = lab.Ports("", 9000)
				h.Network("apps").Add(c)
				contains(h, h.operate("list", "--json"), "host port 9000/tcp is in use")
				contains(h, h.finds("port-contested").Cause, "Docker's -p has host port 9000 too")
				h.run("docker", "rm", "--force", "theirs")
				h.LAN.Reaches(lab.HostV4, 9000, "ours")
				equal(h, "findings", len(h.doctor()), 0)
			})
		})
	}
}
