package integration

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"

	"nomad-bridge-cni/test/lab"
)

// access says who may connect. A network has that of its last successful ADD or
// init, for all its running containers.
type access struct {
	// ingress is empty if the configuration leaves it out.
	ingress string
	// allowFrom is a key of modelClients, or "" for anyone.
	allowFrom string
}

// modelClients are the CIDRs of the machines outside the host, by their names.
var modelClients = map[string]string{
	"lan": `["192.0.2.0/24", "2001:db8:1::/64"]`,
	"far": `["198.51.100.0/24", "2001:db8:2::/64"]`,
}

func (a access) keys() (keys []string) {
	if a.ingress != "" {
		keys = append(keys, fmt.Sprintf(`"ingress": %q`, a.ingress))
	}
	if a.allowFrom != "" {
		keys = append(keys, `"allowFrom": `+modelClients[a.allowFrom])
	}
	return keys
}

// options are the settings that a container keeps from the ADD that attached it.
type options struct {
	ipMasq, snat bool
	mtu          int
}

// oneOf lists the values that something may have. There are several after a killed
// call, which may or may not have taken effect.
type oneOf[T comparable] []T

func (o *oneOf[T]) add(value T) {
	if !slices.Contains(*o, value) {
		*o = append(*o, value)
	}
}

// agree returns what f says of the values, and whether it says the same of all.
func (o oneOf[T]) agree(f func(T) bool) (answer, certain bool) {
	answer = f(o[0])
	return answer, !slices.ContainsFunc(o, func(value T) bool { return f(value) != answer })
}

type networkKind int

const (
	bridgeNetwork networkKind = iota
	macvlanNetwork
	// dropInNetwork is Nomad's built-in bridge. Only drop-in.json can be edited.
	dropInNetwork
)

// modelNetwork is a network whose configuration the model edits.
type modelNetwork struct {
	*lab.Network
	kind networkKind
	name string
	// bridge and ipam, which is members of the IPAM entry, are for a bridgeNetwork. Without a bridge it is ptp's.
	bridge, ipam string
	// gateway is empty unless the builtin driver can make the interface.
	gateway string

	// access and options are what the configuration says now.
	access  access
	options options
	// builtin chooses the driver, which no container may be able to tell.
	builtin bool
	// inForce is the access that running containers must have.
	inForce oneOf[access]
}

// modelNetworks returns networks with small pools, which fill with dead owners.
func modelNetworks(h *lab.Host) []*modelNetwork {
	h.LAN.Sh(fmt.Sprintf(`for net in 10.0.0.0/14 172.26.64.0/20; do ip route add $net via %s; done
		ip route add fd00:2::/64 via %s`, lab.HostV4, lab.HostV6))
	return []*modelNetwork{
		{name: "small", bridge: "br1", gateway: "10.1.0.1", ipam: `"subnet": "10.1.0.0/29", "routes": [{"dst": "0.0.0.0/0"}]`},
		{name: "dual", bridge: "br2", gateway: "10.2.0.1", ipam: `"ranges": [[{"subnet": "10.2.0.0/28"}], [{"subnet": "fd00:2::/124"}]],
			"routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]`},
		{name: "routed", gateway: "10.3.0.1", ipam: `"subnet": "10.3.0.0/29", "routes": [{"dst": "0.0.0.0/0"}]`},
		{name: "lan", kind: macvlanNetwork},
		{name: "nomad", kind: dropInNetwork, gateway: "172.26.64.1"},
	}
}

// reset writes the configuration that a run starts and ends with.
func (n *modelNetwork) reset(h *lab.Host) {
	n.access, n.options = access{}, options{ipMasq: n.kind != macvlanNetwork, snat: true, mtu: 1500}
	n.builtin = false
	n.write(h)
}

// edit draws the access anew, or the options, or both.
func (n *modelNetwork) edit(h *lab.Host, random *rand.Rand) {
	toss := func() bool { return random.IntN(2) == 0 }
	what := random.IntN(3)
	n.builtin = toss()
	if what != 0 {
		n.access = access{allowFrom: []string{"", "lan", "far"}[random.IntN(3)]}
		if n.kind != macvlanNetwork {
			n.access.ingress = []string{"", "open", "published"}[random.IntN(3)]
		}
	}
	if what != 1 && n.kind != dropInNetwork {
		n.options.mtu = 1400 + 50*random.IntN(3)
		if n.kind == bridgeNetwork {
			n.options.ipMasq, n.options.snat = toss(), toss()
		}
	}
	n.write(h)
}

// keys returns those that a conflist and the drop-in's settings have in common.
func (n *modelNetwork) keys() []string {
	return append(n.access.keys(), fmt.Sprintf(`"builtin": %t`, n.builtin))
}

func (n *modelNetwork) write(h *lab.Host) {
	ports := fmt.Sprintf(`{"type": "portmap", "capabilities": {"portMappings": true}, "snat": %t}`, n.options.snat)
	keys := n.keys()
	switch n.kind {
	case bridgeNetwork:
		plugin := fmt.Sprintf(`"type": "bridge", "bridge": %q, "isGateway": true`, n.bridge)
		if n.bridge == "" {
			plugin = `"type": "ptp"`
		}
		link := fmt.Sprintf(`{%s, "ipMasq": %t, "mtu": %d, "ipam": {"type": "host-local", %s}}`,
			plugin, n.options.ipMasq, n.options.mtu, n.ipam)
		n.Network = h.Network(n.name, append(keys, lab.PolicyKey, delegates(link, `{"type": "firewall"}`, ports))...)
	case macvlanNetwork:
		link := fmt.Sprintf(`{"type": "macvlan", "mtu": %d, %s}`, n.options.mtu, lanIPAM4)
		n.Network = h.Network(n.name, append(keys, `"hostAccess": {}`, delegates(link, ports))...)
	case dropInNetwork:
		dropInSettings(h, keys...)
		n.Network = h.Conflist(nomadBridge)
		h.Must(os.Remove(n.File)) // Nomad has no file for it
	}
}

// interfaceCall prepares the one process that makes or removes a container's interface.
func (n *modelNetwork) interfaceCall(command string, c *lab.Container) *lab.Call {
	if n.kind != dropInNetwork {
		return n.Call(command, c)
	}
	step, list := *n.Network, *n.List
	list.Plugins, step.List = list.Plugins[1:], &list
	call := step.Call(command, c)
	call.Program = dropInDir + "/bridge"
	return call
}
