package hostnet

import (
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/linux/sysctl"
)

// localnet names the sysctl that lets a link carry 127.0.0.0/8, which the host's clients of
// a port on 127.0.0.1 need.
func localnet(link string) sysctl.Key { return sysctl.IPv4(link, "route_localnet") }

func localnetOn(link string) bool { return isOn(localnet(link)) }

// WithLocalnet returns the links, other than lo, that among selects and that have
// route_localnet on.
func WithLocalnet(among func(name string) bool) (names []string, err error) {
	links, err := rtnl.Host.Links()
	for _, l := range links {
		if l.Name != "lo" && among(l.Name) && localnetOn(l.Name) {
			names = append(names, l.Name)
		}
	}
	return names, err
}
