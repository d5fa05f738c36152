package rtnl

import (
	"encoding/binary"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

const noLinkLocalLearn = 1 << 0 // BR_BOOLOPT_NO_LL_LEARN

var netfilterCalls = [...]int{unix.IFLA_BR_NF_CALL_IPTABLES, unix.IFLA_BR_NF_CALL_IP6TABLES}

// CallsNetfilter reports whether a bridge is known to pass both IP families through
// br_netfilter, whatever the host's sysctls say. It must also learn no MAC from the frames
// to 01:80:c2:00:00:0x, which no chain sees.
func CallsNetfilter(bridge string) bool {
	replies, _ := request(unix.RTM_GETLINK, 0, linkHeader(0), nl.NewRtAttr(unix.IFLA_IFNAME, nl.ZeroTerminated(bridge)), withoutStats())
	if len(replies) == 0 {
		return false
	}
	options := attribute(attribute(replies[0][unix.SizeofIfInfomsg:], unix.IFLA_LINKINFO), unix.IFLA_INFO_DATA)
	switches := attribute(options, unix.IFLA_BR_MULTI_BOOLOPT)
	return len(switches) >= 4 && binary.NativeEndian.Uint32(switches)&noLinkLocalLearn != 0 &&
		string(attribute(options, unix.IFLA_BR_NF_CALL_IPTABLES))+string(attribute(options, unix.IFLA_BR_NF_CALL_IP6TABLES)) == "\x01\x01"
}

// SetCallsNetfilter turns that on or off for the bridge at index.
func SetCallsNetfilter(index int, on bool) error {
	value := []byte{0}
	if on {
		value[0] = 1
	}
	info := nl.NewRtAttr(unix.IFLA_LINKINFO, nil)
	info.AddRtAttr(unix.IFLA_INFO_KIND, nl.ZeroTerminated("bridge"))
	options := info.AddRtAttr(unix.IFLA_INFO_DATA, nil)
	for _, option := range netfilterCalls {
		options.AddRtAttr(option, value)
	}
	// struct br_boolopt_multi has the values, and then the mask.
	options.AddRtAttr(unix.IFLA_BR_MULTI_BOOLOPT, slices.Concat(nl.Uint32Attr(uint32(value[0])*noLinkLocalLearn), nl.Uint32Attr(noLinkLocalLearn)))
	_, err := request(unix.RTM_NEWLINK, unix.NLM_F_ACK, linkHeader(index), info)
	return err
}
