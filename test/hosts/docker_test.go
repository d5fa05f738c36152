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

// We have turned forwarding on, so Docker sets no policy, and it is our table that keeps the
// host's own networks apart.
func TestDockerThatStartsAfterTheFirstContainerWorks(t *testing.T) {
	both(t, func(h *host) {
		inner := h.NewNetns("inner")
		inner.Serve(lab.Port)
		h.Sh(`ip link add inner0 up type veth peer name eth0 netns inner; ip addr add 203.0.113.1/24 dev inner0
			ip -n inner addr add 203.0.113.2/24 dev eth0; ip -n inner link set eth0 up; ip -n inner route add default via 203.0.113.1
			ip -n lan route add 203.0.113.0/24 via ` + lab.HostV4)
		h.Shipped("bridge").Add(h.Container("ours", 8080))
		theirs := h.startDocker().container("theirs", publish(9000)...)
		contains(h, h.run("iptables", "-S", "FORWARD"), "-P FORWARD ACCEPT")

		h.LAN.Reaches(lab.HostV4, 8080, "ours")
		h.LAN.Reaches(lab.HostV4, 9000, "theirs")
		theirs.Reaches(lab.FarV4, lab.Port, "far")
		theirs.Reaches("203.0.113.2", lab.Port, "inner")
		h.LAN.Misses("203.0.113.2", lab.Port)
	})
}
