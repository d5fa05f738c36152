package bench

import (
	"net"
	"os"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/test/lab"
)

// trackFlows replaces the host's conntrack entries with n that concern no mapped
// port: half established TCP and half UDP. They are written, not caused by
// packets, so that they outlast the run.
func (h *host) trackFlows(n int) {
	const lifetime, portsPerPeer = 3 * 3600, 25000
	handle, err := netlink.NewHandle(unix.NETLINK_NETFILTER)
	h.Must(err)
	defer handle.Close()
	h.Must(handle.ConntrackTableFlush(netlink.ConntrackTable))
	local := net.ParseIP(lab.HostV4).To4()
	for i := range n {
		peer, port := net.IP{198, 51, 100, byte(1 + i/portsPerPeer)}, uint16(32768+i%portsPerPeer)
		flow := &netlink.ConntrackFlow{FamilyType: unix.AF_INET, TimeOut: lifetime}
		protocol, service := uint8(unix.IPPROTO_UDP), uint16(53)
		if i%2 == 0 {
			protocol, service = unix.IPPROTO_TCP, 443
			flow.ProtoInfo = &netlink.ProtoInfoTCP{State: nl.TCP_CONNTRACK_ESTABLISHED}
		}
		flow.Forward = netlink.IPTuple{Protocol: protocol, SrcIP: local, SrcPort: port, DstIP: peer, DstPort: service}
		flow.Reverse = netlink.IPTuple{Protocol: protocol, SrcIP: peer, SrcPort: service, DstIP: local, DstPort: port}
		h.Must(handle.ConntrackCreate(netlink.ConntrackTable, unix.AF_INET, flow))
	}
}

func (h *host) countFlows() int {
	text, err := os.ReadFile("/proc/sys/net/netfilter/nf_conntrack_count")
	h.Must(err)
	n, err := strconv.Atoi(strings.TrimSpace(string(text)))
	h.Must(err)
	return n
}
