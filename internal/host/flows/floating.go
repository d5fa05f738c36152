package flows

import (
	"net/netip"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/linux/conntrack"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// FollowHostAddrs deletes the flows to mapped ports that began before the host gained or
// lost the address that they are sent to, such as a floating one.
//
// The rules translate a flow only if its address is local at its first packet. So an older
// flow would never reach the container after the address has come, and would keep reaching
// it after the address has gone to another machine. sets are those in force, newest first.
func FollowHostAddrs(sets []model.PortSet) error {
	var mappings []portmap.Mapping
	var targets []netip.Addr
	// The rules of an opaque set are not ours, and may translate an address that is not local.
	translatedOnlyIfLocal := map[netip.Addr]bool{}
	for _, set := range sets {
		mappings = append(mappings, set.Mappings...)
		for _, target := range set.Targets {
			targets = append(targets, target.Addr())
			translatedOnlyIfLocal[target.Addr()] = !set.Opaque
		}
	}
	filter := inFamiliesOf(targets)
	filter.Ports = udpPorts(mappings)
	forwards := firewall.Resolve(sets)
	local := localAddrs{}
	return deleteStale(filter, func(f conntrack.Connection) bool {
		dst := f.Original.Dst
		_, mapped := forwards.Lookup(udpSocket(dst))
		// A loopback address never moves, and some are left untranslated on purpose.
		if !mapped || dst.Addr().IsLoopback() {
			return false
		}
		if !f.Redirected() {
			return local.has(dst.Addr())
		}
		return translatedOnlyIfLocal[f.Reply.Src.Addr()] && !local.has(dst.Addr())
	})
}
