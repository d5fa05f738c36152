package cluster

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

// heartbeats make the servers give up on a silent client after about 12 s.
const heartbeats = `server {
  min_heartbeat_ttl      = "2s"
  heartbeat_grace        = "9s"
  failover_heartbeat_ttl = "15s"
}`

// fleet is three servers and three clients, which all have the example conflist.
type fleet struct {
	*site
	servers, clients []*agent.Agent
	// nomad is the server that the test talks to.
	nomad   *agent.Agent
	network *lab.Network
	// cniArgs is set if this Nomad passes a job's arguments to plugins.
	cniArgs bool
}

func newFleet(t *testing.T) *fleet {
	t.Helper()
	f := &fleet{site: newSite(t)}
	for i := 1; i <= 3; i++ {
		m, addr := f.machine(fmt.Sprint("server", i), i)
		f.servers = append(f.servers, agent.StartServer(f.Host, agent.Config{
			Name: m.Name, Machine: m, Address: addr, Peers: []string{"192.0.2.1", "192.0.2.2", "192.0.2.3"}, HCL: agent.ACLOn + heartbeats,
		}))
	}
	f.nomad, f.cniArgs = f.servers[0], f.servers[0].AtLeast(1, 9)
	f.authorize(f.servers...)
	example, err := os.ReadFile(filepath.Join(lab.Root(), "conflist", "cluster-macvlan.conflist"))
	f.Must(err)
	conflist := strings.Replace(string(example), "/etc/nomad-cluster-ipam/token", tokenFile, 1)
	f.network = f.Conflist(conflist)
	for i := 1; i <= 3; i++ {
		m, addr := f.machine(fmt.Sprint("client", i), 10+i)
		f.clients = append(f.clients, agent.StartClient(f.Host, agent.Config{
			Name: m.Name, Machine: m, Address: addr, Interface: "eth0", Conflists: []string{conflist}, HCL: agent.ACLOn,
		}, f.servers[0], f.servers[1:]...))
	}
	agent.Ready(f.clients...)
	return f
}

func TestCluster(t *testing.T) {
	if !agent.Isolate(t) {
		return
	}
	start := time.Now()
	f := newFleet(t)
	defer f.witness(f.clients)()
	stage := func(name string) { t.Logf("%3.0f s: %s", time.Since(start).Seconds(), name) }

	stage("a name follows a drain")
	db := f.nameFollowsADrain()
	stage("60 allocations")
	f.sixtyAnswer()
	stage("the leader dies and a client is cut off")
	cut := f.clientOf(db)
	f.allocateThroughFailures(cut)
	stage("the cut-off client keeps its addresses")
	f.cutOffClientKeepsItsAddresses(db)
	stage("the client returns")
	f.route(cut, "del")
	f.leasesMatchTheKernel(cut)
	f.nomad.Submit(f.asking("db-again", "IP_NAME", "db"))
	again := f.nomad.Running("db-again", 1)[0]
	equal(f.site, "the name's address in the end", again.NetworkStatus.Address, db.NetworkStatus.Address)
	f.serve(again)
	f.Reaches(again.NetworkStatus.Address, lab.Port, again.ID)
	stage("done")
}

func (f *fleet) job(id string, count int) *api.Job {
	job := agent.Job(id, "cni/"+f.network.List.Name, count)
	job.Spreads = []*api.Spread{api.NewSpread("${node.unique.id}", 100, nil)}
	return job
}

// asking returns a job that asks for an address, in the way that this Nomad allows.
func (f *fleet) asking(id, arg, value string) *api.Job {
	job := f.job(id, 1)
	if f.cniArgs {
		job.TaskGroups[0].Networks[0].CNI = &api.CNIConfig{Args: map[string]string{arg: value}}
	} else {
		job.Meta = map[string]string{"cni_" + strings.ToLower(arg): value}
	}
	return job
}

func (f *fleet) clientOf(alloc *api.Allocation) *agent.Agent {
	return f.clients[slices.IndexFunc(f.clients, func(c *agent.Agent) bool { return c.Name == alloc.NodeName })]
}

func (f *fleet) serve(alloc *api.Allocation) *lab.Netns {
	netns := f.clientOf(alloc).Netns(alloc.ID)
	netns.Serve(lab.Port)
	return netns
}

func (f *fleet) nameFollowsADrain() *api.Allocation {
	f.nomad.Submit(f.asking("fixed", "IP", "192.0.2.249"))
	equal(f.site, "the address that a job asked for", f.nomad.Running("fixed", 1)[0].NetworkStatus.Address, "192.0.2.249")
	f.nomad.StopJob("fixed")

	f.nomad.Submit(f.asking("db", "IP_NAME", "db"))
	before := f.nomad.Running("db", 1)[0]
	addr := before.NetworkStatus.Address
	f.serve(before)
	f.Reaches(addr, lab.Port, before.ID)
	_, err := f.nomad.API.Nodes().UpdateDrain(before.NodeID, &api.DrainSpec{Deadline: -1}, false, nil)
	f.Must(err)
	var after *api.Allocation
	agent.Wait(f.Host, func() error {
		if after = f.nomad.Running("db", 1)[0]; after.NodeID == before.NodeID {
			return errors.New("the allocation has not moved")
		}
		return nil
	})
	equal(f.site, "the name's address after the drain", after.NetworkStatus.Address, addr)
	f.serve(after)
	f.Reaches(addr, lab.Port, after.ID) // with the old MAC in our table until the move
	_, err = f.nomad.API.Nodes().UpdateDrain(before.NodeID, nil, true, nil)
	f.Must(err)
	return after
}

func (f *fleet) sixtyAnswer() {
	f.nomad.Submit(f.job("web", 60))
	allocs := f.nomad.Running("web", 60)
	askers, addrs := map[string]*lab.Netns{}, map[string]bool{}
	for _, alloc := range allocs {
		askers[alloc.NodeName], addrs[alloc.NetworkStatus.Address] = f.serve(alloc), true
	}
	equal(f.site, "distinct addresses", len(addrs), 60)
	equal(f.site, "nodes", len(askers), 3)
	for _, alloc := range allocs {
		f.clientOf(alloc).Machine.Reaches(alloc.NetworkStatus.Address, lab.Port, alloc.ID)
		for _, asker := range askers {
			asker.Reaches(alloc.NetworkStatus.Address, lab.Port, alloc.ID)
		}
	}
}

// route adds or deletes the routes that lose the servers' packets to a client. Its
// containers stay on the LAN, which is what makes their addresses unsafe to reuse.
func (f *fleet) route(client *agent.Agent, verb string) {
	for _, server := range f.servers {
		server.Machine.Sh("ip route " + verb + " blackhole " + client.Address)
	}
}

func (f *fleet) allocateThroughFailures(cut *agent.Agent) {
	address, err := f.nomad.API.Status().Leader()
	f.Must(err)
	i := slices.IndexFunc(f.servers, func(s *agent.Agent) bool { return address == s.Address+":4647" })
	leader := f.servers[i]
	f.nomad = f.servers[(i+1)%len(f.servers)]

	const count = 18
	job := f.job("more", count)
	job.TaskGroups[0].ReschedulePolicy = &api.ReschedulePolicy{Unlimited: new(true), Delay: new(5 * time.Second), DelayFunction: new("constant")}
	before := len(f.inUse(f.clients))
	f.nomad.Submit(job)
	f.Eventually(func() error {
		if len(f.inUse(f.clients)) == before {
			return errors.New("no allocation has got an address")
		}
		return nil
	})
	leader.Kill()
	f.route(cut, "add")
	f.T.Logf("%d of %d allocations had an address at the failure", len(f.inUse(f.clients))-before, count)

	agent.Wait(f.Host, func() error {
		node, _, err := f.nomad.API.Nodes().Info(cut.NodeID(), nil)
		if err == nil && node.Status != api.NodeStatusDown {
			return errors.New(cut.Name + " is not down")
		}
		return err
	})
	agent.Wait(f.Host, func() error {
		if slices.ContainsFunc(f.nomad.Running("more", count), func(a *api.Allocation) bool { return a.NodeName == cut.Name }) {
			return errors.New("the lost allocations are not replaced")
		}
		return nil
	})
}

func (f *fleet) cutOffClientKeepsItsAddresses(db *api.Allocation) {
	addr, cut, operator := db.NetworkStatus.Address, f.clientOf(db), f.nomad.Machine
	f.nomad.StopJob("db")
	equal(f.site, "the name's holder", f.leases(operator, f.network)[addr].State, "lost")
	f.nomad.Submit(f.asking("usurper", "IP_NAME", "db"))
	agent.Wait(f.Host, func() error {
		allocs, err := f.nomad.Allocs("usurper")
		if report := agent.Describe(allocs...); !strings.Contains(report, "lost and may still be using it") {
			return errors.Join(err, fmt.Errorf("the name was not refused:\n%s", report))
		}
		return nil
	})

	// Nomad's own collector is left to TestReclaim. Forcing it here would remove the
	// node too, and with ACLs on the servers would then refuse the returning client.
	f.mustOperate(operator, f.network, "gc")
	leases := f.leases(operator, f.network)
	for addr, netns := range f.inUse([]*agent.Agent{cut}) {
		if leases[addr].Holder.Node != cut.Name {
			f.T.Errorf("%s is in use in %s, and its lease is %+v", addr, netns, leases[addr])
		}
	}
	f.Reaches(addr, lab.Port, db.ID)
}

// leasesMatchTheKernel waits until the returned client has ended what the servers
// gave up, and exactly the addresses in use are leased.
func (f *fleet) leasesMatchTheKernel(returned *agent.Agent) {
	agent.Wait(f.Host, func() error {
		if left := f.inUse([]*agent.Agent{returned}); len(left) > 0 {
			return fmt.Errorf("%s still has %v", returned.Name, left)
		}
		return nil
	})
	agent.Wait(f.Host, func() (err error) {
		for _, client := range f.clients {
			if _, err := f.operate(client.Machine, f.network, "gc"); err != nil {
				return err
			}
		}
		inUse := f.inUse(f.clients)
		for addr, l := range f.leases(f.nomad.Machine, f.network) {
			holder := filepath.Base(inUse[addr])
			if delete(inUse, addr); l.State != "reserved" && holder != l.Holder.Container && (l.Holder.Job != "" || holder != l.Holder.Node) {
				err = errors.Join(err, fmt.Errorf("%s is used by %s, and its lease is %+v", addr, holder, l))
			}
		}
		if len(inUse) > 0 {
			err = errors.Join(err, fmt.Errorf("in use without a lease: %v", inUse))
		}
		return err
	})
}
