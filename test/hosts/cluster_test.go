package hosts

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

// meshKey returns the cluster key of a dual-stack network. more is empty, or members with a comma after them.
func meshKey(server, more string) string {
	return fmt.Sprintf(`"cluster": {"ranges": [%s, %s], %s"nomad": {"address": "http://%s:4646"}}`, site.Range4, site.Range6, more, server)
}

// The host is one node of three, under a policy. Its neighbour has a plain route to it, and
// the far machine a tunnel.
func TestNomadClusterBehindFirewalls(t *testing.T) {
	lab.Parallel(t)
	for name, start := range map[string]func(h *host) (reload func(), ufw string){
		"docker": func(h *host) (func(), string) {
			d := h.startDocker()
			contains(h, h.Sh("iptables -S FORWARD"), "-P FORWARD DROP")
			return func() { d.stop(); d.start() }, ""
		},
		"ufw": func(h *host) (func(), string) {
			ufw := h.UFW()
			h.Sh(ufw + " --force enable")
			return func() { h.Sh(ufw + " reload") }, ufw
		},
		"firewalld": func(h *host) (func(), string) {
			f := h.startFirewalld("external") // which masquerades all that leaves
			return func() { f.cmd("--reload") }, ""
		},
	} {
		t.Run(name, func(t *testing.T) {
			both(t, func(h *host) {
				h.Sysctl("net/ipv4/conf/all/rp_filter", "1")
				reload, ufw := start(h)
				nodes, network := h.startMesh()
				var containers []*lab.Container
				for i, n := range nodes {
					containers = append(containers, n.Add(network, n.Container(fmt.Sprint("task", i), 8080).As("prod/web")))
				}
				if name != "docker" { // which leaves the host's own ports open
					f := h.finds("tunnel-closed")
					contains(h, f.Cause, "("+name+")")
					h.Sh(strings.Replace(f.Fix, "ufw ", ufw+" ", 1))
				}
				for range 2 {
					h.await(func() error { // the nodes' own paths come back before the mapped ports
						if out := h.operate("repair", "--dry-run"); !strings.Contains(out, "Nothing to mend") {
							return errors.New(out)
						}
						return nil
					})
					h.await(func() error { return site.Connected(containers...) })
					for _, c := range containers[1:] {
						h.Reaches(c.IP(), lab.Port, c.ID)
						h.Must(c.ReachAsItself(lab.HostV4, 8080, "task0"))
						h.Must(c.ReachAsItself(lab.HostV6, 8080, "task0"))
					}
					h.Must(containers[0].ReachAsItself(lab.FarV4, 8080, "task2"))
					h.Must(containers[0].ReachAsItself(lab.FarV6, 8080, "task2"))
					h.Far.Reaches(lab.HostV4, 8080, "task0")
					h.healthy("--probe")
					reload()
				}
			})
		})
	}
}

func (h *host) startMesh() ([]*site.Node, *lab.Network) {
	neighbour := h.NewNetns("neighbour")
	h.LAN.Sh("ip link add lan0 link eth0 netns neighbour type macvlan mode bridge")
	neighbour.Sh("ip link set lan0 name eth0 up; ip addr add 192.0.2.11/24 dev eth0; ip addr add 2001:db8:1::11/64 dev eth0 nodad")
	// A macvlan cannot talk to its parent, so its router is a sibling.
	h.LAN.Sh(`ip link add side0 link eth0 up type macvlan mode bridge; ip addr add 192.0.2.12/32 dev side0; ip route add 192.0.2.11 dev side0
		echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore; ip addr add 2001:db8:1::12/128 dev side0 nodad; ip route add 2001:db8:1::11 dev side0`)
	neighbour.Sh("ip route add default via 192.0.2.12; ip route add default via 2001:db8:1::12")
	agent.Ready(agent.StartServer(h.Host, agent.Config{Machine: agent.NewMachine(h.Host, h.LAN), Address: lab.LANV4}))
	h.WritePolicy(`{"version": 1, "isolateNamespaces": true}`)
	network := h.Network("mesh", meshKey("198.51.100.1", ""), lab.PolicyKey, `"ingress": "published"`)
	nodes := []*site.Node{site.NodeOn(h.Host, agent.Local(h.Host)), site.NodeOn(h.Host, agent.NewMachine(h.Host, neighbour)), site.NodeOn(h.Host, agent.NewMachine(h.Host, h.Far))}
	site.Join("mesh", nodes...)
	return nodes, network
}
