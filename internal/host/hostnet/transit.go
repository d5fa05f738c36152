package hostnet

import (
	"regexp"
	"strings"
	"sync"

	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/linux/sysctl"
	"nomad-bridge-cni/internal/model"
)

// guestBridge matches the bridges of container and VM managers. Each wants its guests
// forwarded and filters for them itself, and its bridge may be there before it has started.
var guestBridge = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`^(docker0|docker_gwbridge|br-[0-9a-f]{12}|nomad|(cni|cni-podman|podman|virbr|lxcbr|lxdbr|incusbr)\d+)$`)
})

// containerLink matches the random names that the stock plugins and Docker give to a link
// which comes and goes with one container. It may be on no bridge, for a moment or for good.
var containerLink = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`^(veth[0-9a-f]{7,8}|bwp[0-9a-f]{12})$`)
})

// ObserveTransit returns the host's own networks, while a family is not forwarded yet.
func ObserveTransit(family model.Family) (model.Transit, error) {
	links, err := rtnl.Host.Links()
	bridges := map[int]bool{}
	for _, link := range links {
		bridges[link.Index] = link.Kind == "bridge"
	}
	transit := model.Transit{Family: family}
	for _, link := range links {
		isPort := bridges[link.Master]
		if link.Name == "lo" || isPort || isForGuests(&link) {
			continue
		}
		transit.Links = append(transit.Links, link.Name)
		if link.Kind == "bridge" {
			transit.Bridges = append(transit.Bridges, link.Name)
		}
		if isOn(ownSwitch(link.Name, family)) {
			transit.Forwarding = append(transit.Forwarding, link.Name)
		}
	}
	return transit, err
}

// isForGuests reports whether a link leads to containers or VMs.
func isForGuests(link *model.Link) bool {
	if link.Kind == "bridge" && (Ours(link) || guestBridge().MatchString(link.Name)) {
		return true
	}
	return strings.HasPrefix(link.Name, model.HostLinkPrefix) || containerLink().MatchString(link.Name)
}

// ownSwitch names the sysctl that forwards one link's packets while the host-wide one is off.
func ownSwitch(link string, family model.Family) sysctl.Key {
	if family == model.IPv6 {
		return sysctl.IPv6(link, "force_forwarding") // since Linux 6.17
	}
	return sysctl.IPv4(link, "forwarding")
}
