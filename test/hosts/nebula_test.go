package hosts

import (
	"fmt"
	"testing"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

const nebulaConfig = `
pki: {ca: /run/lab/nebula/ca.crt, cert: /run/lab/nebula/%[1]s.crt, key: /run/lab/nebula/%[1]s.key}
static_host_map: {%[2]q: ["%[3]s:4242"]}
listen: {host: 0.0.0.0, port: 4242}
tun: {dev: nebula1, mtu: 1300}
logging: {level: warning}
firewall:
  outbound: [{port: any, proto: any, host: any}]
  inbound: [{port: any, proto: any, host: any}]
`

// overlayNode is a machine on a LAN and on a Nebula overlay.
type overlayNode struct {
	*agent.Machine
	lan, overlay string
	client       *agent.Agent
}

// startNebula joins two new machines by a switch on the host, and by an overlay across it.
func (h *host) startNebula() [2]*overlayNode {
	h.T.Helper()
	h.Sh(`ip link add switch up type bridge; ip addr add 203.0.113.254/24 dev switch
		mkdir /run/lab/nebula; cd /run/lab/nebula; nebula-cert ca -name lab`)
	var nodes [2]*overlayNode
	for i := range nodes {
		name := fmt.Sprint("node", i)
		n := &overlayNode{Machine: agent.NewMachine(h.Host, h.NewNetns(name)), lan: fmt.Sprint("203.0.113.", i+1), overlay: fmt.Sprint("100.64.0.", i+1)}
		h.Sh(fmt.Sprintf(`ip link add %[1]s up master switch type veth peer name eth0 netns %[1]s
			cd /run/lab/nebula; nebula-cert sign -name %[1]s -ip %[2]s/24`, name, n.overlay))
		// With ICMP filtered, nothing tells a sender that its packets are too large.
		n.Sh("ip addr add " + n.lan + `/24 dev eth0; ip link set eth0 up; ip route add default via 203.0.113.254
			iptables -P FORWARD DROP; iptables -A OUTPUT -p icmp -j DROP`)
		nodes[i] = n
	}
	for i, n := range nodes {
		peer, file := nodes[1-i], "/run/lab/nebula/"+n.Name+".yml"
		h.Write(file, fmt.Sprintf(nebulaConfig, n.Name, peer.overlay, peer.lan), 0o600)
		h.Start(n.Command("nebula", "-config", file))
		n.Serve(lab.Port)
	}
	for i, n := range nodes {
		h.await(func() error { return n.Reach(nodes[1-i].overlay, lab.Port, nodes[1-i].Name) })
	}
	return nodes
}

// The overlay's MTU of 1300 leaves less than IPv6 needs.
func TestNomadClusterOverNebula(t *testing.T) {
	on(t, []lab.Firewall{lab.NFTables}, func(h *host) {
		agent.Ready(agent.StartServer(h.Host, agent.Config{Address: "203.0.113.254"}))
		network := h.Network("mesh", meshKey("203.0.113.254", `"interface": "nebula1", `))
		var nodes []*site.Node
		for _, n := range h.startNebula() {
			nodes = append(nodes, site.NodeOn(h.Host, n.Machine))
		}
		site.Join("mesh", nodes...)
		// Nothing of the containers' may be on the LAN in the clear.
		h.Sh(`nft 'add table bridge wire; add chain bridge wire forward { type filter hook forward priority 0; };
			add rule bridge wire forward udp dport 4242 accept; add rule bridge wire forward meta l4proto { tcp, udp } counter drop'`)
		h.Must(site.Connected(nodes[0].Add(network, nodes[0].Container("first")), nodes[1].Add(network, nodes[1].Container("second"))))
		contains(h, h.Sh("nft list table bridge wire"), "packets 0 ")
		contains(h, nodes[0].Run(site.Agent, "nodes"), "100.64.0.2", "vxlan")
	})
}

// Two clients have the overlay as their network_interface (nomad#7761).
func TestNomadOnNebula(t *testing.T) {
	both(t, func(h *host) {
		server := agent.StartServer(h.Host, agent.Config{Address: "203.0.113.254", HCL: agent.Patient})
		nodes := h.startNebula()
		apps, path := h.Network("apps", `"mtuFrom": "nebula1"`), h.installDropIn(`"mtuFrom": "nebula1"`)
		for _, n := range nodes {
			n.client = agent.StartClient(h.Host, agent.Config{
				Name: n.Name, Machine: n.Machine, Address: n.lan, Interface: "nebula1", CNIPath: path, Conflists: []string{string(apps.List.Bytes)},
				HCL: "client {\n host_network \"overlay\" {\n interface = \"nebula1\"\n }\n}",
			}, server)
		}
		agent.Ready(nodes[0].client, nodes[1].client)

		for port, mode := range map[int]string{8081: "cni/apps", 8082: "bridge"} {
			// A static port puts one allocation on each node.
			job := withPort(agent.Job(fmt.Sprint("job", port), mode, 2), port)
			job.TaskGroups[0].Networks[0].ReservedPorts[0].HostNetwork = "overlay"
			server.Submit(job)
			tasks := map[string]*lab.Netns{}
			for _, alloc := range server.Running(*job.ID, 2) {
				n := nodes[0]
				if alloc.NodeName != n.Name {
					n = nodes[1]
				}
				contains(h, n.Sh("nomad-bridge-cni list --json"), alloc.ID)
				tasks[n.Name] = n.client.Netns(alloc.ID)
				tasks[n.Name].Serve(lab.Port)
			}
			for i, n := range nodes {
				peer := nodes[1-i]
				tasks[n.Name].Reaches(peer.overlay, port, tasks[peer.Name].Name)
				n.Reaches(peer.overlay, port, tasks[peer.Name].Name)
				n.Misses(peer.lan, port)
			}
			receiver := tasks[nodes[1].Name]
			receiver.StopServing()
			h.Must(tasks[nodes[0].Name].Transfer(nodes[1].overlay, port, receiver, lab.Port))
		}
	})
}
