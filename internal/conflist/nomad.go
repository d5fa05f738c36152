package conflist

import (
	"fmt"
	"net/netip"
	"path/filepath"

	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/lease"
	"nomad-bridge-cni/internal/model"
)

// What Nomad uses for `mode = "bridge"` unless its client block says otherwise.
const (
	NomadNetwork = "nomad"
	NomadBridge  = "nomad"
	NomadSubnet  = "172.26.64.0/20"
)

// NomadLeaseDirs returns where recent and older releases of Nomad keep the
// leases of the built-in network.
func NomadLeaseDirs() []lease.Dir {
	return []lease.Dir{lease.Dir(filepath.Join(lease.NomadDataDir, NomadNetwork)), lease.Dir(filepath.Join(lease.DataDir, NomadNetwork))}
}

// Nomad describes the built-in network as the stock plugins build it. They give
// every veth an MTU of 1500, so the bridge has that too.
func Nomad(bridge string, subnets []netip.Prefix) (*config.Network, error) {
	var ranges [][]config.Object
	var routes []config.Object
	for _, subnet := range subnets {
		ranges = append(ranges, []config.Object{{"subnet": config.Marshal(subnet)}})
		routes = append(routes, config.Object{"dst": config.Marshal(netip.PrefixFrom(model.FamilyOf(subnet.Addr()).Unspecified(), 0))})
	}
	return config.Parse(fmt.Appendf(nil, `{"cniVersion": "0.4.0", "name": %q, "backend": "iptables", "delegates": [
		{"type": "loopback"},
		{"type": "bridge", "bridge": %s, "isGateway": true, "ipMasq": true, "mtu": 1500,
		 "ipam": {"type": "host-local", "dataDir": %q, "ranges": %s, "routes": %s}},
		{"type": "firewall", "iptablesAdminChainName": %q},
		{"type": "portmap"}]}`,
		NomadNetwork, config.Marshal(bridge), lease.NomadDataDir, config.Marshal(ranges), config.Marshal(routes), config.NomadAdminChain))
}
