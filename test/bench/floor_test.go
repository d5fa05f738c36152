package bench

import (
	"encoding/json"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"nomad-bridge-cni/test/lab"
)

// floorDriver runs the program in floor/.
type floorDriver struct{ h *lab.Host }

var subnetBits = netip.MustParsePrefix(subnet).Bits()

func newFloor(h *lab.Host) floorDriver {
	h.Sh(`ip link add bench0 address 02:00:00:00:00:01 up type bridge
		ip addr add ` + netip.PrefixFrom(netip.MustParseAddr(gateway), subnetBits).String() + ` dev bench0
		echo 1 >/proc/sys/net/ipv4/ip_forward
		nft -f - <<-END
		table ip floor {
			map ports { type inet_proto . inet_service : ipv4_addr . inet_service; }
			chain prerouting {
				type nat hook prerouting priority dstnat
				fib daddr type local dnat ip to meta l4proto . th dport map @ports
			}
		}
		END`)
	return floorDriver{h}
}

func (d floorDriver) call(v verb, c *container, run runner) (time.Duration, error) {
	input, err := json.Marshal(struct {
		Add                          bool
		Netns, Bridge, Veth, Gateway string
		Address                      netip.Addr
		Bits                         int
		Mappings                     []lab.Mapping
	}{v == add, c.File, "bench0", "veth" + c.Name, gateway, c.address, subnetBits, c.mappings})
	if err != nil {
		return 0, err
	}
	cmd := d.h.Command(filepath.Join(lab.Root(), "build", "floor"))
	cmd.Env = os.Environ()
	_, took, err := timeProcess(cmd, input, run)
	return took, err
}
