package firewall_test

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// firstMatch is the model: try every mapping in order, as a chain of rules does.
func firstMatch(newestFirst []model.PortSet, protocol portmap.Protocol, dst netip.AddrPort) (firewall.Forward, bool) {
	for i, p := range newestFirst {
		for _, m := range p.Mappings {
			everywhere := !m.HostIP.IsValid() || (m.HostIP.IsUnspecified() && m.HostIP.Is4() == dst.Addr().Is4())
			if m.Protocol != protocol || m.HostPort != dst.Port() || (!everywhere && m.HostIP != dst.Addr()) {
				continue
			}
			for _, target := range p.Targets {
				if target.Addr().Is4() == dst.Addr().Is4() {
					return firewall.Forward{To: netip.AddrPortFrom(target.Addr(), m.ContainerPort), By: &newestFirst[i]}, true
				}
			}
		}
	}
	return firewall.Forward{}, false
}

func TestResolveAgreesWithFirstMatch(t *testing.T) {
	var hostIPs []netip.Addr
	for _, text := range []string{"", "0.0.0.0", "::", "192.0.2.1", "192.0.2.2", "2001:db8::1", "2001:db8::2"} {
		addr, _ := netip.ParseAddr(text)
		hostIPs = append(hostIPs, addr)
	}
	local := append(slices.Clone(hostIPs[3:]), netip.MustParseAddr("127.0.0.1"), netip.MustParseAddr("2001:db8::3"))
	protocols := []portmap.Protocol{portmap.TCP, portmap.UDP}

	random := rand.New(rand.NewPCG(3, 4))
	for range 3000 {
		publications := make([]model.PortSet, random.IntN(5))
		for i := range publications {
			p := &publications[i]
			p.Targets = []netip.Prefix{
				netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 0, 0, byte(i)}), 24),
				netip.PrefixFrom(netip.AddrFrom16([16]byte{0: 0xfd, 15: byte(i)}), 64),
			}[random.IntN(2) : 1+random.IntN(2)]
			for n := range random.IntN(5) {
				p.Mappings = append(p.Mappings, portmap.Mapping{
					Protocol: protocols[random.IntN(2)], HostIP: hostIPs[random.IntN(len(hostIPs))],
					HostPort: uint16(random.IntN(2)), ContainerPort: uint16(n),
				})
			}
		}
		forwards := firewall.Resolve(publications)
		for _, protocol := range protocols {
			for i := range 2 * len(local) {
				dst := netip.AddrPortFrom(local[i/2], uint16(i%2))
				got, found := forwards.Lookup(firewall.Socket{Protocol: protocol.Number(), AddrPort: dst})
				if want, mapped := firstMatch(publications, protocol, dst); got != want || found != mapped {
					t.Fatalf("%s/%s goes to %s, want %s, in %+v", dst, protocol, got.To, want.To, publications)
				}
			}
		}
	}
}
