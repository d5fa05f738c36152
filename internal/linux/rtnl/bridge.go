package rtnl

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nlsock"
	"nomad-bridge-cni/internal/model"
)

const noLinkLocalLearn = 1 << 0 // BR_BOOLOPT_NO_LL_LEARN

// CallsNetfilter reports whether a bridge is known to pass both IP families through
// br_netfilter, whatever the host's sysctls say. It must also learn no MAC from the frames
// to 01:80:c2:00:00:0x, which no chain sees.
func CallsNetfilter(bridge string) bool {
	options := hostLinkAttrs(linkHeader(0), nameAttr(bridge)).Nested(unix.IFLA_LINKINFO).Nested(unix.IFLA_INFO_DATA)
	switches := options.Get(unix.IFLA_BR_MULTI_BOOLOPT)
	learnsNone := len(switches) >= 4 && binary.NativeEndian.Uint32(switches)&noLinkLocalLearn != 0
	return learnsNone && options.Uint8(unix.IFLA_BR_NF_CALL_IPTABLES) == 1 && options.Uint8(unix.IFLA_BR_NF_CALL_IP6TABLES) == 1
}

// SetCallsNetfilter turns all that CallsNetfilter asks about on or off, for the bridge at index.
func SetCallsNetfilter(index int, on bool) error {
	value := []byte{0}
	if on {
		value[0] = 1
	}
	info := nl.NewRtAttr(unix.IFLA_LINKINFO, nil)
	info.AddRtAttr(unix.IFLA_INFO_KIND, nl.ZeroTerminated("bridge"))
	options := info.AddRtAttr(unix.IFLA_INFO_DATA, nil)
	options.AddRtAttr(unix.IFLA_BR_NF_CALL_IPTABLES, value)
	options.AddRtAttr(unix.IFLA_BR_NF_CALL_IP6TABLES, value)
	// struct br_boolopt_multi has the values, and then the mask.
	switches := slices.Concat(nl.Uint32Attr(uint32(value[0])*noLinkLocalLearn), nl.Uint32Attr(noLinkLocalLearn))
	options.AddRtAttr(unix.IFLA_BR_MULTI_BOOLOPT, switches)
	_, err := Request(unix.RTM_NEWLINK, unix.NLM_F_ACK, linkHeader(index), info)
	return err
}

// SetBridgePort turns on flags of a port of one of the host's bridges.
func SetBridgePort(index int, hairpin, isolated bool) error {
	header := nl.NewIfInfomsg(unix.AF_BRIDGE)
	header.Index = int32(index)
	flags := nl.NewRtAttr(unix.IFLA_PROTINFO|unix.NLA_F_NESTED, nil)
	if hairpin {
		flags.AddRtAttr(nl.IFLA_BRPORT_MODE, []byte{1})
	}
	if isolated {
		flags.AddRtAttr(nl.IFLA_BRPORT_ISOLATED, []byte{1})
	}
	if _, err := Request(unix.RTM_SETLINK, unix.NLM_F_ACK, header, flags); err != nil {
		return fmt.Errorf("set the bridge port's flags: %w", err)
	}
	return nil
}

// VLANs returns the VLANs that a port of one of the host's bridges is in.
func VLANs(index int) ([]model.VLAN, error) {
	ports, err := nlsock.Consistent(netlink.BridgeVlanList)
	var vlans []model.VLAN
	for _, info := range ports[int32(index)] {
		vlans = append(vlans, model.VLAN{ID: info.Vid, PVID: info.PortVID(), Untagged: info.EngressUntag()})
	}
	return vlans, err
}
