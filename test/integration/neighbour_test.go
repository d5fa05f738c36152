package integration

import (
	"fmt"
	"net"
	"net/netip"
	"testing"
	"time"

	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/linux/neighbour"
	"nomad-bridge-cni/test/lab"
)

// The cluster IPAM finds the users of an address by these two means. Its own tests need Nomad, which
// is too slow under emulation.
func TestVMIPvlanUsersAreFound(t *testing.T) {
	if !lab.Isolate(t) {
		return
	}
	h := lab.NewHost(t, lab.IPTablesNFT)
	h.NeedLink("ipvlan")
	h.Connect()
	const child = `ip netns add %[1]s
		ip %[2]s link add link %[3]s name child netns %[1]s type ipvlan mode l2
		ip -n %[1]s addr add 192.0.2.%[4]d/24 dev child
		ip -n %[1]s addr add 2001:db8:1::%[4]d/64 dev child nodad
		ip -n %[1]s link set child up`
	h.Sh(fmt.Sprintf(child, "remote", "-n lan", "eth0", 100))
	h.Sh(fmt.Sprintf(child, "sibling", "", "uplink0", 101))
	master, err := net.InterfaceByName("uplink0")
	h.Must(err)

	glance := liveness.GlanceAtNamed(t.Context(), nil)
	for _, prefix := range []string{"192.0.2.", "2001:db8:1::"} {
		answers := func(host string) bool {
			probe := neighbour.Probe{Link: master.Index, MAC: master.HardwareAddr, Addr: netip.MustParseAddr(prefix + host), Wait: time.Second}
			mac, err := probe.Run(t.Context())
			h.Must(err)
			return mac != ""
		}
		equal(h, "an answer from another host's child at "+prefix, answers("100"), true)
		equal(h, "an answer for an unused address at "+prefix, answers("102"), false)
		users := glance.Users(netip.MustParseAddr(prefix + "101"))
		if len(users) != 1 || users[0].Link.Parent != master.Index {
			t.Errorf("the users of %s101 are %+v, want the child of %s", prefix, users, master.Name)
		}
	}
}
