package nomad

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

const (
	dropInDir      = "/run/lab/drop-in"
	dropInSettings = "/etc/nomad-bridge-cni/drop-in.json"
)

// node is a host with a Nomad server and client.
type node struct {
	*lab.Host
	server, client *agent.Agent
	// config is what start gives the client.
	config agent.Config
	// seen holds every allocation that has run, for clean.
	seen []*api.Allocation
}

func newNode(t *testing.T) *node {
	t.Helper()
	n := &node{Host: lab.NewHost(t, lab.IPTablesNFT), config: agent.Config{Interface: lab.Uplink, HCL: `log_level = "DEBUG"`}}
	// On a busy machine a restart of the client can outlast the default grace.
	n.server = agent.StartServer(n.Host, agent.Config{HCL: `server { heartbeat_grace = "10m" }`})
	n.Connect()
	// With Docker's policy, nothing is forwarded unless a rule accepts it. The /etc
	// of links keeps the machine's drop-in settings out, and a test's settings in.
	n.Sh(`iptables -P FORWARD DROP
		mkdir /run/lab/etc; mount --rbind /etc /run/lab/etc; mount -t tmpfs tmpfs /etc
		ln -s /run/lab/etc/* /etc/; rm -f /etc/nomad-bridge-cni`)
	return n
}

func (n *node) addNetwork(network *lab.Network) {
	n.config.Conflists = append(n.config.Conflists, string(network.List.Bytes))
}

// secure turns on ACLs and mutual TLS. It comes before start.
func (n *node) secure() {
	n.T.Helper()
	agent.MakeCertificates(n.Host)
	n.server.Kill()
	n.server.Config, n.config = n.server.WithTLS("server"), n.config.WithTLS("client")
	n.server.HCL += agent.ACLOn
	n.config.HCL += agent.ACLOn
	n.server.Start()
	n.config.Token = agent.BootstrapACL(n.server)
}

// start starts the client, and waits until it can be given work.
func (n *node) start() {
	n.T.Helper()
	n.client = agent.StartClient(n.Host, n.config, n.server)
	agent.Ready(n.client)
}

// resume starts a stopped client, and waits until it has been through the network
// hooks of these allocations. Only its log tells: their state is "running" all along.
func (n *node) resume(allocs ...*api.Allocation) {
	n.T.Helper()
	earlier := len(n.client.Log())
	n.client.Start()
	agent.Wait(n.Host, func() error {
		log := n.client.Log()[earlier:]
		for _, alloc := range allocs {
			if !strings.Contains(log, "start condition has been met, proceeding: alloc_id="+alloc.ID) {
				return fmt.Errorf("the client has not restored %s", alloc.ID)
			}
		}
		// The server still holds the node's registration from before.
		if !strings.Contains(log, "node registration complete") {
			return errors.New("the client has not registered again")
		}
		return nil
	})
	agent.Ready(n.client)
}

// sendsCheck reports whether the release sends CHECK and CNI_ARGS, and sets
// NOMAD_ALLOC_IP_*. Those between the two that are tested do some of this.
func (n *node) sendsCheck() bool { return n.client.AtLeast(1, 11) }

// operate runs an operator's command that must succeed, and returns its output.
func (n *node) operate(args string) string {
	n.T.Helper()
	return n.Sh("CNI_PATH=" + strings.Join(n.Path, ":") + " NETCONFPATH=" + lab.ConfDir + " '" + lab.Binary() + "' " + args)
}

// installDropIn makes the links, and returns the cni_path that the command prints.
func (n *node) installDropIn() []string {
	n.T.Helper()
	out := n.operate("drop-in install " + dropInDir)
	line := regexp.MustCompile(`cni_path\s*= "(.*)"`).FindStringSubmatch(out)
	if line == nil {
		n.T.Fatalf("no cni_path line in:\n%s", out)
	}
	return filepath.SplitList(line[1])
}

// attachment is a row of the list command.
type attachment struct{ ContainerID, Job, Address, Owner string }

func (n *node) attachments() map[string]attachment {
	n.T.Helper()
	var list struct{ Attachments []attachment }
	n.Must(json.Unmarshal([]byte(n.operate("list --json")), &list))
	byID := map[string]attachment{}
	for _, a := range list.Attachments {
		byID[a.ContainerID] = a
	}
	return byID
}

// serves fails the test unless the plugin has each allocation on record as alive.
// Without it, a test of drop-in mode could pass on the stock plugins.
func (n *node) serves(allocs ...*api.Allocation) {
	n.T.Helper()
	recorded := n.attachments()
	for _, alloc := range allocs {
		want := attachment{ContainerID: alloc.ID, Job: recorded[alloc.ID].Job, Address: alloc.NetworkStatus.Address, Owner: "alive"}
		equal(n, "the record", recorded[alloc.ID], want)
	}
}

// job reads a file of jobs/, with its mode and any further variables set.
func (n *node) job(name string, m mode, variables ...string) *api.Job {
	n.T.Helper()
	text, err := os.ReadFile(filepath.Join("jobs", name+".nomad.hcl"))
	n.Must(err)
	job, err := n.server.API.Jobs().ParseHCLOpts(&api.JobsParseRequest{
		JobHCL: string(text), Variables: strings.Join(append(variables, fmt.Sprintf("mode = %q", m)), "\n"), Canonicalize: true,
	})
	n.Must(err)
	return job
}

func renamed(job *api.Job, id string) *api.Job {
	job.ID, job.Name = &id, &id
	return job
}

// run submits a job and returns its allocations once they all run. None may
// have needed a replacement.
func (n *node) run(job *api.Job) []*api.Allocation {
	n.T.Helper()
	count := 0
	for _, group := range job.TaskGroups {
		count += *group.Count
	}
	n.server.Submit(job)
	allocs := n.server.Running(*job.ID, count)
	all, err := n.server.Allocs(*job.ID)
	n.Must(err)
	if len(all) != count {
		n.T.Fatalf("%s took %d allocations, want %d:\n%s", *job.ID, len(all), count, agent.Describe(all...))
	}
	n.seen = append(n.seen, allocs...)
	return allocs
}

// stop stops jobs, and waits until the host has no trace of their allocations.
func (n *node) stop(jobIDs ...string) {
	n.T.Helper()
	for _, id := range jobIDs {
		_, _, err := n.server.API.Jobs().Deregister(id, false, nil)
		n.Must(err)
	}
	var traces []string
	for _, alloc := range n.seen {
		if slices.Contains(jobIDs, alloc.JobID) {
			traces = append(traces, alloc.ID, regexp.QuoteMeta(alloc.NetworkStatus.Address)+`\b`)
		}
	}
	agent.AwaitGone(n.Host, traces...)
}

// clean stops every job, and waits until only what networks share is left.
func (n *node) clean() {
	n.T.Helper()
	var jobIDs []string
	for _, alloc := range n.seen {
		jobIDs = append(jobIDs, alloc.JobID)
	}
	n.stop(slices.Compact(jobIDs)...)
	agent.AwaitNoContainer(n.Host)
	equal(n, "attachments on record", len(n.attachments()), 0)
}

func (n *node) info() *api.Node {
	n.T.Helper()
	info, _, err := n.server.API.Nodes().Info(n.client.NodeID(), nil)
	n.Must(err)
	return info
}
