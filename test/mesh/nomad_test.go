package mesh

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

const (
	// patientServers do not give up on a client during the test.
	patientServers = "server {\n heartbeat_grace = \"10m\"\n}\n"
	dropInDir      = "/run/lab/drop-in"
	builtInRange   = `{"subnet": "10.128.0.0/16", "nodePrefix": 24}`
)

// fleet is three servers and its clients on both LANs, with ACLs and mutual TLS. Each client
// has the conflist, and the drop-in as a second cluster network.
type fleet struct {
	*fixture
	network *lab.Network
	servers []*agent.Agent
	clients []*client
	// identifies is set if this Nomad tells plugins whose container it is.
	identifies bool
}

type client struct {
	*site.Node
	nomad *agent.Agent
	// tasks holds an allocation of each job, by the job's ID.
	tasks map[string]*lab.Container
}

func newFleet(t *testing.T) *fleet {
	t.Helper()
	f := &fleet{fixture: &fixture{Site: site.New(lab.NewHost(t, lab.IPTablesNFT))}}
	f.FilterICMP()
	f.PrivateEtc()
	agent.MakeCertificates(f.Host)
	lans, peers := []site.LAN{site.East, site.East, site.West}, []string{site.East.V4(1), site.East.V4(2), site.West.V4(3)}
	for i, lan := range lans {
		n := f.Node(fmt.Sprint("server", i+1), lan, i+1)
		f.servers = append(f.servers, agent.StartServer(f.Host,
			agent.Config{Name: n.Name, Machine: n.Machine, Address: n.V4(), Peers: peers, HCL: agent.ACLOn + patientServers}.WithTLS("server")))
	}
	f.server = f.servers[0]
	f.identifies = f.server.AtLeast(1, 10)
	authorize(f.Host, f.servers...)

	local := fmt.Sprintf(`"nomad": {"tokenFile": %q, "tls": {"caFile": %q, "certFile": %q, "keyFile": %q}}`, tokenFile, agent.CAFile, agent.CertFile, agent.KeyFile)
	keys := []string{clusterKey(dualStack, local)}
	if f.identifies {
		f.put(policyVariable, map[string]string{"policy": tenantsApart})
		keys = []string{clusterKey(dualStack, local, sharedByVar), ownFileKey}
	}
	f.network = f.Network(name, keys...)
	f.Write("/etc/nomad-bridge-cni/drop-in.json", "{"+clusterKey(builtInRange, local)+"}", 0o644)
	f.Sh(lab.Binary() + " drop-in install " + dropInDir)
	return f
}

func (f *fleet) addClient(lan site.LAN) *client {
	number := 11 + len(f.clients)
	c := &client{Node: f.node(fmt.Sprint("client", number), lan, number), tasks: map[string]*lab.Container{}}
	c.nomad = agent.StartClient(f.Host, agent.Config{
		Name: c.Name, Machine: c.Machine, Address: c.V4(), Interface: "eth0", Conflists: []string{string(f.network.List.Bytes)},
		CNIPath: append([]string{dropInDir}, f.Path...), HCL: fmt.Sprintf("%sclient {\n bridge_network_subnet = \"10.128.%d.0/24\"\n}\n", agent.ACLOn, number),
	}.WithTLS("client"), f.servers[0], f.servers[1:]...)
	c.startAgent()
	f.clients = append(f.clients, c)
	return c
}

func (c *client) startAgent() { c.StartAgent("--nomad-config", c.nomad.Dir) }

func (f *fleet) converge() {
	var nodes []*site.Node
	for _, c := range f.clients {
		agent.Ready(c.nomad)
		nodes = append(nodes, c.Node)
	}
	site.Converge(name, nodes...)
	site.Converge("nomad", nodes...)
}

// place runs a job on a client, and returns its allocation at the address that Nomad advertises.
func (f *fleet) place(c *client, namespace, id, mode string) *lab.Container {
	f.T.Helper()
	job := agent.Job(id+"-"+c.Name, mode, 1)
	job.Namespace, job.Constraints = &namespace, []*api.Constraint{api.NewConstraint("${node.unique.name}", "=", c.Name)}
	f.server.Submit(job)
	alloc := f.server.Running(*job.ID, 1)[0]
	task := &lab.Container{Netns: c.nomad.Netns(alloc.ID), ID: alloc.ID, Result: &current.Result{}}
	task.Serve(lab.Port)
	for _, addr := range append([]string{alloc.NetworkStatus.Address}, strings.Fields(task.Sh(`ip -o -6 addr show scope global | awk '{print $4}' | cut -d/ -f1`))...) {
		task.Result.IPs = append(task.Result.IPs, &current.IPConfig{Address: net.IPNet{IP: net.ParseIP(addr)}})
	}
	c.tasks[id] = task
	return task
}

func (f *fleet) placeBoth(c *client) {
	f.place(c, "default", "web", "cni/"+name)
	f.place(c, "default", "old", "bridge")
}

func (f *fleet) allConnected() {
	f.T.Helper()
	for _, job := range []string{"web", "old"} {
		var tasks []*lab.Container
		for _, c := range f.clients {
			tasks = append(tasks, c.tasks[job])
		}
		f.awaitConnected(tasks...)
	}
}

func TestOnNomad(t *testing.T) {
	if !agent.Isolate(t) {
		return
	}
	start := time.Now()
	stage := func(name string) { t.Logf("%3.0f s: %s", time.Since(start).Seconds(), name) }
	f := newFleet(t)
	east, near, west := f.addClient(site.East), f.addClient(site.East), f.addClient(site.West)
	f.converge()
	for _, c := range f.clients {
		f.placeBoth(c)
	}
	f.allConnected()

	// From here on these lose no datagram, directly or through the tunnel. Their nodes get no
	// further ADD from the stock bridge plugin, which flushes the bridge's neighbours.
	var streams []func()
	for _, pair := range [][2]*client{{east, near}, {east, west}, {west, near}} {
		for job, to := range pair[1].tasks {
			for _, addr := range site.AddrsOf(to) {
				streams = append(streams, pair[0].tasks[job].Stream(addr, to.ID))
			}
		}
	}
	stage("a node joins")
	restless := f.addClient(site.West)
	f.converge()
	f.placeBoth(restless)
	f.allConnected()
	f.checkTenants(restless, east)

	stage("it changes its address, and its LAN")
	restless.Move(site.East, 77)
	restless.nomad.Restart()          // or it would take minutes to notice
	agent.Wait(f.Host, func() error { // it may first publish the IPv4 address alone
		for _, pair := range [][2]*client{{east, restless}, {near, restless}, {restless, east}} {
			if routes := pair[0].Routes(); !strings.Contains(routes, " via "+pair[1].V6()+" ") {
				return fmt.Errorf("%s has no plain route to %s:\n%s", pair[0].Name, pair[1].Name, routes)
			}
		}
		return nil
	})
	f.allConnected()
	equal(t, "the path to it", east.Nodes("--network", name, restless.Name)[0].Nodes[0].Paths[restless.Subnets(name)[0]], "direct")

	stage("agents are killed")
	for _, c := range []*client{east, west} {
		c.KillAgent()
		f.allConnected()
		c.startAgent()
	}

	stage("the leader dies")
	address, err := f.server.API.Status().Leader()
	f.Must(err)
	leader := slices.IndexFunc(f.servers, func(s *agent.Agent) bool { return address == s.Address+":4647" })
	f.servers[leader].Kill()
	f.server = f.servers[(leader+1)%len(f.servers)]
	f.awaitConnected(east.tasks["web"], restless.Add(f.network, restless.Container("leaderless").As("default/web")))

	stage("all servers are down, and a node reboots")
	for _, s := range f.servers {
		s.Kill()
	}
	restless.Reboot()
	harden(restless.Node)
	restless.startAgent()
	// Under the policy, a new container cannot start until the others can learn its job.
	offline := restless.Container("offline").As("default/late")
	if f.identifies {
		f.Refused(restless.Call("ADD", f.network, offline), codeRetry)
	} else {
		f.awaitConnected(east.tasks["web"], west.tasks["web"], restless.Add(f.network, offline))
	}
	restless.Serve(lab.Port)
	f.Eventually(func() error { return west.Reach(restless.Gateways(name)[0], lab.Port, restless.Name) })

	stage("the servers return")
	for _, s := range f.servers {
		s.Start()
	}
	agent.Ready(f.servers...)
	restless.nomad.Start()
	if f.identifies {
		f.Eventually(func() error { return restless.Call("ADD", f.network, offline) })
	}
	f.awaitConnected(east.tasks["web"], west.tasks["web"], offline)
	for _, stop := range streams {
		stop()
	}
	f.checkSubnetsDiffer()
	stage("done")
}

// checkTenants starts a job in another namespace.
func (f *fleet) checkTenants(on, other *client) {
	if !f.identifies {
		return
	}
	_, err := f.server.API.Namespaces().Register(&api.Namespace{Name: "ci"}, nil)
	f.Must(err)
	build := f.place(on, "ci", "build", "cni/"+name)
	f.awaitKnown(build, other.Node)
	for _, addr := range site.AddrsOf(other.tasks["web"]) {
		build.Misses(addr, lab.Port)
	}
	other.tasks["web"].Misses(build.IP(), lab.Port)
	other.Reaches(build.IP(), lab.Port, build.ID)
}

func (f *fleet) checkSubnetsDiffer() {
	holders := map[netip.Prefix]string{}
	for _, c := range f.clients {
		c.AwaitNoProblem(name)
		c.AwaitNoProblem("nomad")
		for _, subnet := range append(c.Subnets(name), c.Subnets("nomad")...) {
			equal(f.T, "the other holder of "+subnet.String(), holders[subnet], "")
			holders[subnet] = c.Name
		}
		for _, listing := range c.Nodes("--nomad-config", c.nomad.Dir) {
			equal(f.T, "the nodes of "+listing.Network, len(listing.Nodes), len(f.clients))
		}
	}
}
