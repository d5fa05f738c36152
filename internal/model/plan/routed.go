package plan

import (
	"crypto/sha256"
	"encoding/hex"

	"nomad-bridge-cni/internal/model"
)

// A bridge has the gateway's address, and the route to the whole subnet, whether or not it has containers.
// A routed network has that address only on each container's veth, and a route only to each container.

// addRouted makes up for that difference. It adds an unreachable route for each subnet and, where needed, a link that holds
// the gateways. A ptp entry that the operator has written gets no such route, since its subnet may be a part of the LAN's.
func (p *Plan) addRouted(n *model.Network, l *Link) {
	cfg := p.Config
	spansHosts := cfg.Spans != nil
	if cfg.IsRouted() && !spansHosts { // a span is unreachable as a whole
		for _, r := range l.IPAM.Ranges {
			n.Links.Unreachable = model.Union(n.Links.Unreachable, r.Subnet)
		}
	}
	// Other hosts' routes and the host's own DNS queries need the gateway before there is a container.
	if spansHosts || cfg.Nameserver != nil {
		n.Links.Bridges = append(n.Links.Bridges, p.gatewayHolder(l))
	}
}

// gatewayHolder returns a bridge that has the link's gateways and never gets a port. It is a bridge
// because some kernels lack the dummy kind.
func (p *Plan) gatewayHolder(l *Link) model.Bridge {
	const ethernetMTU = 1500
	name := GatewayHolderName(p.Config.Name)
	holder := model.Bridge{Name: name, MAC: p.facts.StableMAC(name), MTU: ethernetMTU}
	for _, r := range l.IPAM.Ranges {
		holder.Gateways = model.Union(holder.Gateways, model.HostPrefix(r.Gateway))
	}
	return holder
}

// GatewayHolderName returns the name of the link that holds a routed network's gateways, if it has one.
func GatewayHolderName(network string) string {
	sum := sha256.Sum256([]byte(network))
	return "nbg-" + hex.EncodeToString(sum[:4])
}
