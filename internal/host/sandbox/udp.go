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
	err := n.Do(func() (err error) {
		v4, err = os.ReadFile("/proc/thread-self/net/snmp")
		if err != nil {
			return err
		}
		v6, err = os.ReadFile("/proc/thread-self/net/snmp6")
		if errors.Is(err, fs.ErrNotExist) {
			return nil // the kernel has no IPv6
		}
		return err
	})
	return err != nil || countedUDP4(string(v4)) || countedUDP6(string(v6))
}

// countedUDP4 reads /proc/net/snmp, which has a line of names and a line of values for each
// protocol. A counter that is missing is not taken for zero.
func countedUDP4(snmp string) bool {
	counters := map[string]string{}
	var names []string
	for line := range strings.Lines(snmp) {
		fields := strings.Fields(line)
		areValues := len(names) > 0 && len(names) == len(fields) && names[0] == fields[0]
		if !areValues {
			names = fields
			continue
		}
		for i, name := range names {
			counters[names[0]+name] = fields[i]
		}
	}
	return counters["Udp:InDatagrams"] != "0" || counters["Udp:OutDatagrams"] != "0" || counters["Ip:ForwDatagrams"] != "0"
}

// countedUDP6 reads /proc/net/snmp6, which has a name and a value on each line.
func countedUDP6(snmp6 string) bool {
	for line := range strings.Lines(snmp6) {
		fields := strings.Fields(line)
		if len(fields) != 2 || fields[1] == "0" {
			continue
		}
		switch fields[0] {
		case "Udp6InDatagrams", "Udp6OutDatagrams", "Ip6OutForwDatagrams":
			return true
		}
	}
	return false
}
