package flows

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/host/hostnet"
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
	scope := conntrack.Filter{
		IPv4:  slices.ContainsFunc(targets, netip.Addr.Is4),
		IPv6:  slices.ContainsFunc(targets, netip.Addr.Is6),
		Ports: udpPorts(mappings),
	}
	forwards := firewall.Resolve(sets)
	local := localAddrs{}
	return conntrack.Evict(scope, func(f conntrack.Flow) bool {
		dst := f.Original.Dst
		_, mapped := forwards.Lookup(firewall.Socket{Protocol: unix.IPPROTO_UDP, AddrPort: dst})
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

// localAddrs tells whether addresses are the host's own, and asks the kernel once for each.
type localAddrs map[netip.Addr]bool

func (known localAddrs) has(addr netip.Addr) bool {
	local, asked := known[addr]
	if !asked {
		local = hostnet.IsLocal(addr)
		known[addr] = local
	}
	return local
}
