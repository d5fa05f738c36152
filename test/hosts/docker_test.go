package hosts

import (
	"testing"

	"nomad-bridge-cni/test/lab"
)

// Docker sets FORWARD's policy to DROP, and each side's ports must answer under it.
func TestPortsAnswerBesideDocker(t *testing.T) {
	both(t, func(h *host) {
		h.Sysctl("net/ipv4/ip_forward", "0")
		d := h.startDocker()
		contains(h, h.run("iptables", "-S", "FORWARD"), "-P FORWARD DROP")
		theirs := d.container("theirs", publish(9000)...)
		ours := h.Shipped("bridge").Add(h.Container("ours", 8080))

		h.LAN.Reaches(lab.HostV4, 8080, "ours")
		h.LAN.Reaches(lab.HostV4, 9000, "theirs")
		theirs.Reaches(lab.FarV4, lab.Port, "far")
		ours.Reaches(lab.FarV4, lab.Port, "far")
		h.healthy()
	})
}
