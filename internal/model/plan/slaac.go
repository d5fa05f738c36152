package plan

import (
	"strings"
	"time"

	"nomad-bridge-cni/internal/model/config"
)

// How long ADD waits for an address from a router advertisement.
const (
	// slaacAsked is for a link on which a tuning entry turns SLAAC on.
	slaacAsked = 10 * time.Second
	// slaacImplied is for a link without IPAM, which may be meant to have no address.
	slaacImplied = 4 * time.Second
)

// slaacWait returns how long to wait for SLAAC on l. A network asks for it through a tuning entry
// that sets accept_ra or autoconf, or by giving the link no IPAM.
func (p *Plan) slaacWait(l *Link) (wait time.Duration) {
	if l.IPAM.Type == "" && l.canHearRouters() {
		wait = slaacImplied
	}
	for i := range p.Config.Delegates {
		d := &p.Config.Delegates[i]
		for key, value := range d.Sysctls {
			switch ipv6Setting(key, p.ifNameOf(d), l.Name) {
			case "disable_ipv6":
				if value != "0" {
					return 0
				}
			case "accept_ra", "autoconf":
				if value == "0" {
					return 0
				}
				wait = slaacAsked
			}
		}
	}
	return wait
}

// canHearRouters reports whether router advertisements can reach the link.
func (l *Link) canHearRouters() bool {
	switch l.Type {
	case config.TypeBridge:
		return !l.Dormant
	case config.TypeMacvlan, config.TypeVLAN:
		return true
	case config.TypeIPvlan:
		return l.Mode == "l2"
	}
	return false
}

// ipv6Setting returns the SETTING of a sysctl net.ipv6.conf.LINK.SETTING, if that applies to the link
// of this name, and else "". The tuning plugin replaces "IFNAME" with its own CNI_IFNAME, tuningIfName.
func ipv6Setting(key, tuningIfName, link string) string {
	parts := strings.FieldsFunc(key, func(r rune) bool { return r == '.' || r == '/' })
	if len(parts) != 5 || parts[1] != "ipv6" || parts[2] != "conf" {
		return ""
	}
	target := parts[3]
	if target == "IFNAME" {
		target = tuningIfName
	}
	switch target {
	case link, "all", "default":
		return parts[4]
	}
	return ""
}
