package cluster

import (
	"errors"
	"testing"

	"nomad-bridge-cni/test/agent"
)

// TestWiredNamesakeKeepsItsLease has a forgotten allocation whose address is on no
// link, as when a runtime has moved it into a virtual machine.
func TestWiredNamesakeKeepsItsLease(t *testing.T) {
	if !agent.Isolate(t) {
		return
	}
	s := newSite(t)
	node, _ := s.machine("node-a", 11)
	server := s.server(agent.Config{})
	agent.Ready(agent.StartClient(s.Host, agent.Config{HCL: agent.ACLOn}, server))
	server.Submit(agent.Job("vm", "host", 1))
	id := server.Running("vm", 1)[0].ID
	network := s.stock("lan", ranges4(100))
	addr := s.add(call{on: node, network: network, id: id})
	node.Sh("ip netns add " + id + "; ip link add veth0 type veth peer name eth0 netns " + id)

	server.StopJob("vm")
	agent.Wait(s.Host, func() error {
		s.Must(server.API.System().GarbageCollect())
		if s.leases(node, network)[addr].State != "forgotten" {
			return errors.New("the servers have not collected the allocation")
		}
		return nil
	})
	successor := call{on: node, network: network, id: "successor"}
	s.mustOperate(node, network, "gc")
	s.refused(successor, codeNoAddress)
	equal(s, "the holder while its namespace is wired", s.leases(node, network)[addr].Holder.Container, id)

	node.Sh("ip link del veth0")
	equal(s, "the address once it is not", s.add(successor), addr)
}
