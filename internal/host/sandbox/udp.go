package sandbox

import (
	"errors"
	"io/fs"
	"os"
	"strings"
)

// CarriedUDP reports whether the namespace may ever have sent UDP: it has counted a
// datagram or has forwarded a packet, or its counters cannot be read. Received
// datagrams count too, since a tunnel in the kernel, such as WireGuard, counts only those.
func (n *Netns) CarriedUDP() bool {
	var v4, v6 []byte
	err := n.do(func() (err error) {
		if v4, err = os.ReadFile("/proc/thread-self/net/snmp"); err != nil {
			return err
		}
		if v6, err = os.ReadFile("/proc/thread-self/net/snmp6"); errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		return err
	})
	counters := map[string]string{}
	// IPv4 has a line of names and a line of values for each protocol.
	var names []string
	for line := range strings.Lines(string(v4)) {
		if fields := strings.Fields(line); len(names) == len(fields) && len(names) > 0 && names[0] == fields[0] {
			for i, name := range names {
				counters[names[0]+name] = fields[i]
			}
		} else {
			names = fields
		}
	}
	if err != nil || counters["Udp:InDatagrams"] != "0" || counters["Udp:OutDatagrams"] != "0" || counters["Ip:ForwDatagrams"] != "0" {
		return true
	}
	for line := range strings.Lines(string(v6)) {
		if fields := strings.Fields(line); len(fields) == 2 && fields[1] != "0" {
			switch fields[0] {
			case "Udp6InDatagrams", "Udp6OutDatagrams", "Ip6OutForwDatagrams":
				return true
			}
		}
	}
	return false
}
