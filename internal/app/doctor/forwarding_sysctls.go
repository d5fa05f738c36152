package doctor

import (
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/linux/sysctl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// checkForwardingSysctls finds forwarding that is switched off where the reconciler does not
// look: for stock containers, and on single links.
func checkForwardingSysctls(x *survey.Survey) {
	for _, c := range x.Containers {
		for _, addr := range c.Addrs {
			link := x.RoutedLink(c, addr)
			if link == nil {
				continue
			}
			// Only the first that is off is reported, since the host's switch sets those of all links.
			keys := forwardingKeys(x, c, addr, link)
			if off := slices.IndexFunc(keys, isOff); off >= 0 {
				reportForwardingOff(x, string(keys[off]))
			}
		}
	}
}

// forwardingKeys returns the sysctls that must be on for a container's address, with the host's own first.
func forwardingKeys(x *survey.Survey, c survey.Container, addr netip.Addr, link *model.Link) []sysctl.Key {
	if !addr.Is4() {
		return []sysctl.Key{sysctl.Forward6}
	}
	arrivals := []string{x.Arrival(netip.Addr{})}
	for _, port := range c.Ports {
		arrivals = append(arrivals, x.Arrival(port.HostIP))
	}
	keys := []sysctl.Key{sysctl.Forward4, sysctl.IPv4(link.Name, "forwarding")}
	for _, name := range slices.Compact(arrivals) {
		if name != "" {
			keys = append(keys, sysctl.IPv4(name, "forwarding"))
		}
	}
	return keys
}

func isOff(key sysctl.Key) bool {
	value, _ := key.Get()
	return value == "0"
}

func reportForwardingOff(x *survey.Survey, key string) {
	reportedAsDrift := slices.ContainsFunc(x.Seen.Drift, func(d model.Drift) bool { return strings.HasPrefix(d.What, key) })
	if reportedAsDrift {
		return
	}
	x.Report(survey.Finding{
		Severity: survey.Error,
		Code:     survey.SysctlWrong,
		Cause:    key + " is 0, so the host does not route for its containers",
		Fix:      "sysctl -w " + conflist.Quote(key) + "=1",
	})
}
