package bench

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

const checkedPort = 8081

// checkedServer answers a service's check.
type checkedServer struct {
	passes atomic.Bool
	// turned gets the time of each answer that differs from the one before.
	turned chan time.Time
	passed atomic.Bool
}

func (s *checkedServer) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	passes := s.passes.Load()
	if !passes {
		w.WriteHeader(http.StatusServiceUnavailable)
	}
	_, _ = io.WriteString(w, "checked\n")
	if s.passed.Swap(passes) != passes {
		s.turned <- time.Now()
	}
}

// measureChanges times how long a change takes to reach the packets of two nodes that know all the services. One of
// them runs the instance whose check turns. The router stands for the other instances.
func (b *servicesBench) measureChanges() {
	b.Serve(lab.Port)
	var leaving []string
	for i := range b.times(10) {
		leaving = append(leaving, fmt.Sprint("leaving-", i))
	}
	b.server.Submit(agent.Advertising("steady", site.East.V4(site.Router)+":80", append(leaving, "turning")...))
	b.server.Running("steady", 1)
	owner, check := b.startCheckedInstance()
	nodes := []*site.Node{owner, b.many.Node}
	for _, n := range nodes {
		n.AwaitStates("turning", "unwatched", "not-ready")
	}

	var passing, failing, removals []float64
	for _, service := range leaving {
		passing = append(passing, b.timeChange(nodes, "turning", owner.Name, true, func() time.Time { return b.turn(check, true) }))
		failing = append(failing, b.timeChange(nodes, "turning", owner.Name, false, func() time.Time { return b.turn(check, false) }))
		registered, _, err := b.server.API.Services().Get(service, nil)
		b.Must(err)
		removals = append(removals, b.timeChange(nodes, service, b.Name, false, func() time.Time {
			start := time.Now()
			_, err := b.server.API.Services().Delete(service, registered[0].ID, nil)
			b.Must(err)
			return start
		}))
	}
	row := func(change string, times []float64) {
		b.row(change+", in force on both nodes: median, worst (ms)", rounded(median(times))+", "+rounded(slices.Max(times)), "1,000")
	}
	row("A check that passes", passing)
	row("A check that fails", failing)
	row("A deregistration", removals)
}

// startCheckedInstance returns a node with a Nomad client and an agent, whose host serves an instance of "turning".
func (b *servicesBench) startCheckedInstance() (*site.Node, *checkedServer) {
	owner := b.node(site.East)
	check := &checkedServer{turned: make(chan time.Time, 1)}
	b.Must(owner.Do(func() error {
		listener, err := new(net.ListenConfig).Listen(b.T.Context(), "tcp", fmt.Sprint(":", checkedPort))
		if err == nil {
			go func() { _ = (&http.Server{Handler: check, ReadHeaderTimeout: time.Minute}).Serve(listener) }()
		}
		return err
	}))
	agent.Ready(agent.StartClient(b.Host, agent.Config{Name: owner.Name, Machine: owner.Machine, Address: owner.V4(), Interface: "eth0"}, b.server))
	b.startAndList(owner)()
	owner.Add(b.network, b.container(owner))

	job := agent.Job("turning", "host", 1)
	job.Constraints = []*api.Constraint{api.NewConstraint("${node.unique.name}", "=", owner.Name)}
	group := job.TaskGroups[0]
	group.Networks[0].ReservedPorts = []api.Port{{Label: "served", Value: lab.Port}, {Label: "checked", Value: checkedPort}}
	group.Services = []*api.Service{{
		Provider: "nomad", Name: "turning", PortLabel: "served",
		Checks: []api.ServiceCheck{{Type: "http", PortLabel: "checked", Path: "/", Interval: time.Second, Timeout: 10 * time.Second}},
	}}
	b.server.Submit(job)
	return owner, check
}

// turn changes a check's answer, and returns when Nomad has been given it.
func (b *servicesBench) turn(check *checkedServer, passes bool) (at time.Time) {
	check.passes.Store(passes)
	select {
	case at = <-check.turned:
	case <-time.After(time.Minute):
		b.T.Fatal("Nomad does not run the check")
	}
	return at
}

// timeChange returns the milliseconds from a change until a server has got the first of a service's new flows from
// every node, or until it has got the last. change returns the moment to count from.
func (b *servicesBench) timeChange(nodes []*site.Node, service, server string, gains bool, change func() time.Time) float64 {
	addrs := make([]string, len(nodes))
	for i, n := range nodes {
		addrs[i] = n.Service(service).Addresses[0]
	}
	start := change()
	ends := make([]time.Time, len(nodes))
	var probes sync.WaitGroup
	for i, n := range nodes {
		probes.Go(func() { ends[i] = probeUntilChanged(n, addrs[i], server, gains) })
	}
	probes.Wait()
	if slices.ContainsFunc(ends, time.Time.IsZero) {
		b.T.Fatalf("a change of %s has not come into force", service)
	}
	return slices.MaxFunc(ends, time.Time.Compare).Sub(start).Seconds() * 1000
}

// probeUntilChanged returns zero if it gives up.
func probeUntilChanged(n *site.Node, addr, server string, gains bool) time.Time {
	// One of two instances is missed so many times in a row once in a billion.
	const enoughMisses = 30
	misses, lastAnswer := 0, time.Now()
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(3 * time.Millisecond) {
		answer, _ := n.Glance(lab.UDP, addr, lab.Port) // A service with no instance refuses.
		misses++
		if answer.Server == server {
			misses, lastAnswer = 0, time.Now()
		}
		if (gains && misses == 0) || (!gains && misses == enoughMisses) {
			return lastAnswer
		}
	}
	return time.Time{}
}
