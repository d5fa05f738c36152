package conflist

import (
	"fmt"
	"net/netip"
	"path/filepath"

	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/model/config"
)

// What Nomad uses for `mode = "bridge"` unless its client block says otherwise.
const (
	NomadNetwork = "nomad"
	NomadBridge  = "nomad"
	NomadSubnet  = config.NomadSubnet
)

// NomadLeaseDirs returns where recent and older releases of Nomad keep the
// leases of the built-in network.
func NomadLeaseDirs() []ipam.Dir {
	return []ipam.Dir{ipam.Dir(filepath.Join(config.NomadDataDir, NomadNetwork)), ipam.Dir(filepath.Join(config.DataDir, NomadNetwork))}
}

// Nomad describes the built-in network as the stock plugins build it. They give
// every veth an MTU of 1500, so the bridge has that too.
func Nomad(bridge string, subnets []netip.Prefix) (*config.Network, error) {
	ipam := config.HostLocalOn(subnets)
	config.Set(ipam, "dataDir", config.NomadDataDir)
	n, err := config.Schema{}.Parse(fmt.Appendf(nil, `{"cniVersion": "0.4.0", "name": %q, "backend": "iptables", "delegates": [
		{"type": "loopback"},
		{"type": "bridge", "bridge": %s, "isGateway": true, "ipMasq": true, "mtu": 1500, "ipam": %s},
		{"type": "firewall", "backend": "iptables", "iptablesAdminChainName": %q},
		{"type": "portmap"}]}`,
		NomadNetwork, config.Marshal(bridge), config.Marshal(ipam), config.NomadAdminChain))
	if err != nil {
		return nil, err
	}
	n.Private = config.NonePrivate
	return n, nil
}
