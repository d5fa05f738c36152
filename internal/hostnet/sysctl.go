package hostnet

import (
	"os"
	"strings"
)

// Sysctl is a kernel setting of the calling thread's network namespace, as a path
// below /proc/sys. Link names may contain dots, so the dotted form will not do.
type Sysctl string

// The forwarding switches.
const (
	Forward4 Sysctl = "net/ipv4/ip_forward"
	Forward6 Sysctl = "net/ipv6/conf/all/forwarding"
)

// LinkSysctl4 names an IPv4 setting of one link.
func LinkSysctl4(link, key string) Sysctl { return Sysctl("net/ipv4/conf/" + link + "/" + key) }

// LinkSysctl6 names an IPv6 setting of one link.
func LinkSysctl6(link, key string) Sysctl { return Sysctl("net/ipv6/conf/" + link + "/" + key) }

// Get reads the setting.
func (s Sysctl) Get() (string, error) {
	value, err := os.ReadFile("/proc/sys/" + string(s))
	return strings.TrimSpace(string(value)), err
}

// Set writes the setting.
func (s Sysctl) Set(value string) error {
	return os.WriteFile("/proc/sys/"+string(s), []byte(value), 0o600)
}

// StrictReversePath reports whether the link drops packets whose source the host
// would answer through another.
func StrictReversePath(link string) bool {
	all, _ := LinkSysctl4("all", "rp_filter").Get()
	own, _ := LinkSysctl4(link, "rp_filter").Get()
	return max(all, own) == "1"
}

func (s *syncer) sysctl(key Sysctl, want string) {
	if have, _ := key.Get(); have != want {
		s.change(SysctlChange, string(key)+" is not "+want, func() error { return key.Set(want) })
	}
}

// forward6 turns IPv6 forwarding on. At that moment the kernel drops the default
// routes that router advertisements gave to links with accept_ra=1, and ignores
// further ones. A value of 2 keeps those links as they were.
func (s *syncer) forward6() {
	if have, _ := Forward6.Get(); have == "1" {
		return
	}
	links, err := here.links()
	if s.fail("list links", err) {
		return
	}
	for _, link := range links {
		a := link.Attrs()
		acceptRA := LinkSysctl6(a.Name, "accept_ra")
		accepting, _ := acceptRA.Get()
		forwarding, _ := LinkSysctl6(a.Name, "forwarding").Get()
		if accepting == "1" && forwarding == "0" && a.Name != "lo" && a.MasterIndex == 0 {
			s.sysctl(acceptRA, "2")
		}
	}
	s.sysctl(Forward6, "1")
}
