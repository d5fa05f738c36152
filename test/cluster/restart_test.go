package cluster

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

// An allocation that is stopping when its agent restarts is reported complete, but
// gets no DEL and keeps its interface.
func TestStoppedWithoutDEL(t *testing.T) {
	if !agent.Isolate(t) {
		return
	}
	s := newSite(t)
	server := s.server(agent.Config{HCL: `server { heartbeat_grace = "10m" }`})
	network := s.Network("lan", `"delegates": [`+macvlan(ranges4(110))+`]`)
	var clients []*agent.Agent
	for i := range 2 {
		m, addr := s.machine(fmt.Sprint("client", i), 11+i)
		clients = append(clients, agent.StartClient(s.Host, agent.Config{
			Name: m.Name, Machine: m, Address: addr, Interface: "eth0", Conflists: []string{string(network.List.Bytes)}, HCL: agent.ACLOn,
		}, server))
	}
	agent.Ready(clients...)
	own, other := clients[0], clients[1]
	named := func(id, name string, on *agent.Agent, argv ...string) *api.Job {
		job := agent.Job(id, "cni/lan", 1, argv...).Constrain(api.NewConstraint("${node.unique.name}", "=", on.Name))
		job.Meta, job.TaskGroups[0].Tasks[0].KillTimeout = map[string]string{"cni_ip_name": name}, new(30*time.Second)
		return job
	}

	// Each task notes its stop signal, and ends only when the test says so.
	old := map[string]*api.Allocation{}
	for _, name := range []string{"db", "queue"} {
		server.Submit(named(name, name, own, "/bin/sh", "-c",
			"trap 'touch /run/lab/stopping-"+name+"' INT TERM; touch /run/lab/started-"+name+"; until test -e /run/lab/end; do sleep 0.1; done"))
		old[name] = server.Running(name, 1)[0]
		agent.Wait(s.Host, func() error { _, err := s.Try("test -e /run/lab/started-" + name); return err })
	}
	for name := range old {
		_, _, err := server.API.Jobs().Deregister(name, false, nil)
		s.Must(err)
		agent.Wait(s.Host, func() error { _, err := s.Try("test -e /run/lab/stopping-" + name); return err })
	}
	own.Kill()
	s.Sh("touch /run/lab/end")
	own.Start()
	for name := range old {
		server.StopJob(name)
	}
	agent.Ready(own)
	addr := old["db"].NetworkStatus.Address
	idle := own.Netns(old["db"].ID)
	idle.Serve(lab.Port)
	s.Reaches(addr, lab.Port, old["db"].ID)

	server.Submit(named("rival", "db", other))
	agent.Wait(s.Host, func() error {
		allocs, _ := server.Allocs("rival")
		if report := agent.Describe(allocs...); !strings.Contains(report, "stopped and may still be using it") {
			return fmt.Errorf("the name was not refused:\n%s", report)
		}
		return nil
	})
	s.contains(s.mustOperate(other.Machine, network, "gc"), "still held")
	s.Reaches(addr, lab.Port, old["db"].ID)

	// The holder's own node needs no operator.
	server.Submit(named("local", "queue", own))
	equal(s, "the name's address on its own node", server.Running("local", 1)[0].NetworkStatus.Address, old["queue"].NetworkStatus.Address)

	s.contains(s.mustOperate(own.Machine, network, "gc"), "settled", old["db"].ID)
	s.Misses(addr, lab.Port)
	server.Submit(named("heir", "db", other))
	heir := server.Running("heir", 1)[0]
	other.Netns(heir.ID).Serve(lab.Port)
	s.Reaches(addr, lab.Port, heir.ID)
}
