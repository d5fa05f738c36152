package sysctl

import (
	"strings"

	"nomad-bridge-cni/internal/linux/files"
)

// Key is a kernel setting of the calling thread's network namespace, as a path
// below /proc/sys. Link names may contain dots, so the dotted form will not do.
type Key string

// The forwarding switches.
const (
	Forward4 Key = "net/ipv4/ip_forward"
	Forward6 Key = "net/ipv6/conf/all/forwarding"
)

// IPv4 names an IPv4 setting of one link.
func IPv4(link, key string) Key { return Key("net/ipv4/conf/" + link + "/" + key) }

// IPv6 names an IPv6 setting of one link.
func IPv6(link, key string) Key { return Key("net/ipv6/conf/" + link + "/" + key) }

// Get reads the setting.
func (k Key) Get() (string, error) {
	value, err := files.ReadRaw("/proc/sys/" + string(k))
	return strings.TrimSpace(string(value)), err
}

// Set writes the setting.
func (k Key) Set(value string) error {
	return files.WriteRaw("/proc/sys/"+string(k), 0, []byte(value))
}

// StrictReversePath reports whether the link drops packets whose source the host
// would answer through another.
func StrictReversePath(link string) bool {
	all, _ := IPv4("all", "rp_filter").Get()
	own, _ := IPv4(link, "rp_filter").Get()
	return max(all, own) == "1"
}
