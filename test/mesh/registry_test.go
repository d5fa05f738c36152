package mesh

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

// These tests are of how agents follow Nomad's services. They have no cluster network, and their token has only the
// policy of docs/services.md.

const servicesPolicy = "services"

func newServicesFixture(t *testing.T) (*fixture, *lab.Network) {
	t.Helper()
	f := &fixture{Site: site.New(lab.NewHost(t, lab.NFTables))}
	f.Serve(lab.Port)
	f.server = agent.StartServer(f.Host, agent.Config{Address: site.East.V4(site.Router), HCL: agent.ACLOn + agent.Patient})
	agent.BootstrapACL(f.server)
	agent.Ready(f.server)
	f.Write(tokenFile, f.server.TokenWith(servicesPolicy, agent.DocumentedPolicy(f.Host, "services.md")), 0o600)
	return f, f.Network("apps", servicesAt(site.East.V4(site.Router)))
}

// servicesAt returns the key of a network whose agent asks the Nomad at an address.
func servicesAt(addr string) string {
	return fmt.Sprintf(`"services": {"upstreams": ["127.0.0.1:5353"], "nomad": {"address": "http://%s:4646", "tokenFile": %q}}`, addr, tokenFile)
}

func (f *fixture) createNamespace(name string) {
	f.T.Helper()
	_, err := f.server.API.Namespaces().Register(&api.Namespace{Name: name}, nil)
	f.Must(err)
}

// awaitFinding waits until doctor has one of a code with the phrase. With no phrase, it waits until there is none.
func (f *fixture) awaitFinding(n *site.Node, code, phrase string) {
	f.T.Helper()
	agent.Wait(f.Host, func() error {
		found := slices.DeleteFunc(n.Doctor().Findings, func(finding site.Finding) bool { return finding.Code != code })
		if (len(found) == 0) != (phrase == "") || !strings.Contains(fmt.Sprint(found), phrase) {
			return fmt.Errorf("for %s, doctor on %s finds %+v, want %q", code, n.Name, found, phrase)
		}
		return nil
	})
}

// awaitAnswer waits until the node's host reaches a server at a service's address.
func (f *fixture) awaitAnswer(n *site.Node, service, server string) {
	f.T.Helper()
	agent.Wait(f.Host, func() error {
		addrs := n.Service(service).Addresses
		if len(addrs) == 0 {
			return fmt.Errorf("%s has no address on %s", service, n.Name)
		}
		return n.Reach(addrs[0], 1, server)
	})
}

func TestOnNomadsRegistry(t *testing.T) {
	if !agent.Isolate(t) {
		return
	}
	const unwatched = "unwatched"
	f, network := newServicesFixture(t)
	bare := f.Node("bare", site.East, 2) // It runs no agent of ours.
	client := agent.StartClient(f.Host, agent.Config{Machine: bare.Machine, Address: bare.V4(), Interface: "eth0", HCL: agent.ACLOn}, f.server)
	agent.Ready(client)
	advertise := func(namespace, job string, lan site.LAN, services ...string) {
		advertising := agent.Advertising(job, lan.V4(site.Router)+":80", services...)
		advertising.Namespace = &namespace
		f.server.Submit(advertising)
	}
	advertise("default", "first", site.East, "api", "web")
	f.server.Running("first", 1)
	n := f.Node("a", site.East, 1)
	n.StartAgent()
	n.Add(network, n.Container("client"))
	f.awaitAnswer(n, "api.default", f.Name)

	t.Log("Events add and remove instances, also in a namespace that is made later.")
	advertise("default", "second", site.West, "api")
	n.AwaitStates("api.default", unwatched, unwatched)
	f.server.StopJob("second")
	n.AwaitStates("api.default", unwatched)
	f.createNamespace("prod")
	advertise("prod", "db", site.East, "db")
	f.awaitAnswer(n, "db.prod", f.Name)

	t.Log("A token that can read nothing takes nothing away.")
	restartWith := func(name, policy string) {
		f.Write(tokenFile, f.server.TokenWith(name, policy), 0o600)
		n.StopAgent()
		n.StartAgent()
	}
	restartWith("nothing", `node { policy = "read" }`)
	f.awaitFinding(n, "services-nomad", "read-job")
	f.awaitAnswer(n, "db.prod", f.Name)

	t.Log("One that cannot read a namespace loses its services, and doctor names it.")
	documented := agent.DocumentedPolicy(f.Host, "services.md")
	restartWith("partial", documented+`namespace "prod" { capabilities = ["list-jobs"] }`)
	f.awaitFinding(n, "services-nomad", "namespace prod")
	n.AwaitStates("db.prod")
	advertise("default", "third", site.East, "cache")
	f.awaitAnswer(n, "cache.default", f.Name)
	f.server.SetPolicy("partial", documented)
	f.awaitAnswer(n, "db.prod", f.Name)
	f.awaitFinding(n, "services-nomad", "")

	t.Log("With the server down nothing changes, even for an agent that starts meanwhile.")
	client.Kill()
	f.server.Kill()
	n.StopAgent()
	n.StartAgent()
	f.awaitFinding(n, "services-nomad", "cannot follow Nomad's services")
	f.awaitAnswer(n, "web.default", f.Name)

	t.Log("What has happened while there was no stream is found by a list.")
	f.Must(syscall.Kill(n.AgentPID(), syscall.SIGSTOP))
	f.server.Start()
	agent.Ready(f.server)
	web, _, err := f.server.API.Services().Get("web", nil)
	f.Must(err)
	_, err = f.server.API.Services().Delete("web", web[0].ID, nil)
	f.Must(err)
	f.Must(syscall.Kill(n.AgentPID(), syscall.SIGCONT))
	n.AwaitStates("web.default")
	f.awaitFinding(n, "services-nomad", "")
	f.awaitAnswer(n, "api.default", f.Name)

	t.Log("A node that is purged takes its instances along, with events of another type.")
	const listed = "follows Nomad's services"
	lists := strings.Count(n.AgentLog(), listed)
	_, _, err = f.server.API.Nodes().Purge(client.NodeID(), nil)
	f.Must(err)
	if !f.server.AtLeast(1, 11) {
		return // Old servers keep them.
	}
	n.AwaitStates("api.default")
	n.AwaitStates("db.prod")
	equal(t, "the number of lists", strings.Count(n.AgentLog(), listed), lists)
}

const healthDir = "/run/lab/health"

// checkedJob returns one on the host's network with three services. The check of each of "api" and "db-main" passes
// while healthDir has a file of that name, and "plain" has none.
func checkedJob() *api.Job {
	job := agent.Job("app", "host", 1, "/bin/sh", "-c", "exec busybox httpd -f -p $NOMAD_PORT_http -h "+healthDir)
	group := job.TaskGroups[0]
	group.Networks[0].DynamicPorts = []api.Port{{Label: "http"}}
	service := func(name string, paths ...string) *api.Service {
		s := &api.Service{Name: name, Provider: "nomad", PortLabel: "http"}
		for _, path := range paths {
			s.Checks = append(s.Checks, api.ServiceCheck{Type: "http", Path: path, Interval: time.Second, Timeout: 5 * time.Second})
		}
		return s
	}
	group.Services = []*api.Service{service("api", "/api"), service("plain")}
	group.Tasks[0].Meta = map[string]string{"role": "main"}
	group.Tasks[0].Services = []*api.Service{service("db-${NOMAD_META_role}", "/db-main")}
	return job
}

func TestOnNomadsChecks(t *testing.T) {
	if !agent.Isolate(t) {
		return
	}
	const ready, notReady = "ready", "not-ready"
	f, _ := newServicesFixture(t)
	owner, other := f.Node("owner", site.East, 1), f.Node("other", site.West, 2)
	other.Configure(f.Network("apps", servicesAt(site.East.V4(site.Router))))
	owner.Configure(f.Network("apps", servicesAt("127.0.0.1")))
	client := agent.StartClient(f.Host, agent.Config{Machine: owner.Machine, Address: owner.V4(), Interface: "eth0", HCL: agent.ACLOn}, f.server)
	agent.Ready(client)
	f.Must(os.Mkdir(healthDir, 0o755))
	job := checkedJob()
	f.server.Submit(job)
	both := func(service string, states ...string) {
		t.Helper()
		owner.AwaitStates(service+".default", states...)
		other.AwaitStates(service+".default", states...)
	}

	t.Log("Nobody knows of the checks until the instance's node has an agent.")
	other.StartAgent()
	other.AwaitStates("api.default", "unwatched")
	owner.StartAgent()
	both("api", notReady)
	both("db-main", notReady)
	both("plain", "unchecked")
	agent.Wait(f.Host, func() error {
		if reason := other.Service("api.default").Instances[0].Reason; !strings.Contains(reason, "fails with status 404") {
			return errors.New("the reason is: " + reason)
		}
		return nil
	})

	t.Log("Each service follows its own check.")
	f.Write(healthDir+"/db-main", "", 0o644)
	both("db-main", ready)
	both("api", notReady)
	f.Write(healthDir+"/api", "", 0o644)
	both("api", ready)

	t.Log("nomad-bridge lists what the instances' own node has.")
	tool := site.Tool{Host: f.Host, Machine: other.Machine, Env: []string{
		"NOMAD_ADDR=http://" + site.East.V4(site.Router) + ":4646", "NOMAD_TOKEN=" + f.server.TokenWith("reader", agent.DocumentedPolicy(f.Host, "tool.md")),
	}}
	type list struct{ Services []site.Service }
	equal(t, "the services", fmt.Sprint(site.ToolJSON[list](tool, 0, "services")), fmt.Sprint(site.ProgramJSON[list](owner, site.Plugin, "services")))
	contains(t, tool.Exits(2, "services", "apu").String(), "no service is named")
	owner.Add(f.Network("apps", servicesAt("127.0.0.1")), owner.Container("client").As("prod/client"))
	f.Write(draftFile, `{"version": 1, "rules": [{"select": {"namespace": "prod"}, "egress": [{"to": [{"domain": "example.com"}]}]}]}`, 0o644)
	for server, phrase := range map[string]string{"api.default.service.nomad": "denied: prod/client/main to host", "example.com": "allowed"} {
		args := []string{"policy", "explain", "prod/client", server, "80/tcp", "--file", draftFile}
		explained := tool.Exits(0, args...).Stdout
		contains(t, explained, phrase)
		contains(t, owner.Run(site.Plugin, args...), explained)
	}

	t.Log("doctor knows of the missing delay on every node, until an update in place adds it.")
	f.awaitFinding(other, "no-shutdown-delay", "api.default")
	job.TaskGroups[0].ShutdownDelay = new(time.Second)
	f.server.Submit(job)
	agent.Wait(f.Host, func() error {
		if found := other.Doctor().Find("no-shutdown-delay"); found == nil || !slices.Equal(found.Details, []string{"db-main.default of job app"}) {
			return fmt.Errorf("doctor finds %+v, want only the task's own service", found)
		}
		return nil
	})

	t.Log("A change while the agent was stopped is told afterwards.")
	owner.StopAgent()
	f.Must(os.Remove(healthDir + "/db-main"))
	owner.StartAgent()
	both("db-main", notReady)
	both("api", ready)

	t.Log("With the server down, only the instance's own node learns of a change.")
	f.server.Kill()
	f.Must(os.Remove(healthDir + "/api"))
	owner.AwaitStates("api.default", notReady)
	other.AwaitStates("api.default", ready)
	f.server.Start()
	other.AwaitStates("api.default", notReady)
	f.awaitFinding(owner, "services-nomad", "")
}

// Both instances fail their checks. One's agent goes on saying so, and the other's is killed.
func TestAStoppedAgentHoldsNoInstanceBack(t *testing.T) {
	if !agent.Isolate(t) {
		return
	}
	f, _ := newServicesFixture(t)
	f.Must(os.Mkdir(healthDir, 0o755))
	working, stopped, other := f.Node("working", site.East, 1), f.Node("stopped", site.East, 2), f.Node("other", site.West, 3)
	other.StartAgent()
	for _, n := range []*site.Node{working, stopped} {
		agent.Ready(agent.StartClient(f.Host, agent.Config{Name: n.Name, Machine: n.Machine, Address: n.V4(), Interface: "eth0", HCL: agent.ACLOn}, f.server))
		n.StartAgent()
	}
	job := checkedJob()
	job.Type = new(api.JobTypeSystem)
	job.TaskGroups[0].ReschedulePolicy, job.TaskGroups[0].Migrate = nil, nil
	f.server.Submit(job)
	other.AwaitStates("api.default", "not-ready", "not-ready")
	working.AwaitStates("api.default", "not-ready", "not-ready")

	stopped.KillAgent()
	time.Sleep(30 * time.Second) // Nothing may change this soon, and asking meanwhile would only cost processor time.
	other.AwaitStates("api.default", "not-ready", "not-ready")
	for _, i := range other.AwaitStates("api.default", "not-ready", "unwatched").Instances {
		if i.Traffic != strings.HasPrefix(i.Address, stopped.V4()+":") {
			t.Errorf("only the instance on the node with no agent should get traffic: %+v", i)
		}
	}
	stopped.StartAgent()
	other.AwaitStates("api.default", "not-ready", "not-ready")

	t.Log("The documented policy lets an agent delete a report, as it does for a node that has gone.")
	asAgent := &api.QueryOptions{AuthToken: f.server.TokenWith("again", agent.DocumentedPolicy(f.Host, "services.md"))}
	reports, _, err := f.server.API.Variables().PrefixList("nomad-bridge-cni/_services/nodes/", asAgent)
	f.Must(err)
	equal(t, "the number of reports", len(reports), 2)
	_, err = f.server.API.Variables().Delete(reports[0].Path, &api.WriteOptions{AuthToken: asAgent.AuthToken})
	f.Must(err)
}
