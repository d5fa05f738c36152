package serve

import (
	"fmt"
	"net/netip"
	"testing"

	"nomad-bridge-cni/internal/feature/services/catalog"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

func TestMappedPortsLeadToContainers(t *testing.T) {
	addr, socket := netip.MustParseAddr, netip.MustParseAddrPort
	container := netip.MustParsePrefix("10.1.0.2/24")
	p := &ports{peers: map[netip.Addr]peerPorts{
		addr("192.0.2.2"): {"mesh", model.MappedPorts{{Protocol: portmap.UDP, At: socket("0.0.0.0:8080"), To: socket("10.2.0.2:81")}}},
	}}
	p.setHostAddrs([]netip.Addr{addr("127.0.0.1"), addr("192.0.2.1")})
	p.setRecords([]*model.Attachment{{
		Job:        model.Job{Alloc: "own"},
		Interfaces: []model.Interface{{Addrs: []netip.Prefix{container}}},
		Ports: model.Ports{
			Mappings: []portmap.Mapping{{Protocol: portmap.TCP, HostPort: 8080, ContainerPort: 80}},
			Targets:  []netip.Prefix{container},
		},
	}})
	for _, c := range []struct {
		at, alloc string
		want      catalog.Via
	}{
		{"192.0.2.1:8080", "own", catalog.Via{To: socket("10.1.0.2:80")}},
		{"192.0.2.1:8081", "own", catalog.Via{}},
		{"192.0.2.2:8080", "peer's", catalog.Via{To: socket("10.2.0.2:81"), Network: "mesh"}},
		{"192.0.2.3:8080", "stranger's", catalog.Via{}},
		{"127.0.0.1:8080", "own", catalog.Via{To: socket("10.1.0.2:80")}},
		{"127.0.0.1:8080", "peer's", catalog.Via{}},
	} {
		if got := p.resolve(catalog.Instance{At: socket(c.at), Job: model.Job{Alloc: c.alloc}}).Via; got != c.want {
			t.Errorf("%s of the allocation %q: got %v, want %v", c.at, c.alloc, got, c.want)
		}
	}
}

func TestNewRangesCountOnceANetworkHasThem(t *testing.T) {
	prefix := netip.MustParsePrefix
	earlier, edited := []netip.Prefix{prefix("10.1.0.0/16"), prefix("fd01::/64")}, []netip.Prefix{prefix("10.2.0.0/16"), prefix("fd02::/64")}
	dualStack := []model.SharedChains{{Family: model.IPv4}, {Family: model.IPv6}}
	for want, stored := range map[string][]model.Network{
		"[10.2.0.0/16 fd02::/64]": nil,
		"[10.1.0.0/16]":           {{Virtual: earlier}},
		"[10.2.0.0/16 fd01::/64]": {{Virtual: earlier, Chains: dualStack}, {Virtual: edited}},
	} {
		if got := fmt.Sprint(rangesToUse(edited, stored)); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
