package hosts

import (
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

// node is a host with a Nomad server and client.
type node struct {
	*host
	server, client *agent.Agent
}

// startNomad starts a server, and a client on the uplink that has these networks.
func (h *host) startNomad(client agent.Config, networks ...*lab.Network) *node {
	h.T.Helper()
	client.Interface = lab.Uplink
	for _, network := range networks {
		client.Conflists = append(client.Conflists, string(network.List.Bytes))
	}
	n := &node{host: h, server: agent.StartServer(h.Host, agent.Config{HCL: agent.Patient, Consul: client.Consul})}
	n.client = agent.StartClient(h.Host, client, n.server)
	agent.Ready(n.client)
	return n
}

// installDropIn makes the links, with the host's backend and further JSON members as
// settings, and returns the cni_path that the command prints.
func (h *host) installDropIn(settings ...string) []string {
	h.T.Helper()
	settings = append(settings, fmt.Sprintf(`"backend": %q`, h.Firewall.Backend()))
	h.Write("/etc/nomad-bridge-cni/drop-in.json", "{"+strings.Join(settings, ", ")+"}", 0o644)
	var printed struct{ CNIPath string }
	h.Must(json.Unmarshal([]byte(h.operate("drop-in", "install", "--json")), &printed))
	return filepath.SplitList(printed.CNIPath)
}

// withPort maps a static host port to lab.Port, under the label "http".
func withPort(job *api.Job, hostPort int) *api.Job {
	job.TaskGroups[0].Networks[0].ReservedPorts = []api.Port{{Label: "http", Value: hostPort, To: lab.Port}}
	return job
}

// place submits a job of one allocation, and returns that once it runs.
func (n *node) place(job *api.Job) *api.Allocation {
	n.T.Helper()
	n.server.Submit(job)
	return n.server.Running(*job.ID, 1)[0]
}

// recorded fails the test unless the plugin has the allocation on record at the
// address that Nomad advertises. Without it, a test could pass on the stock plugins.
func (n *node) recorded(alloc *api.Allocation) {
	n.T.Helper()
	contains(n.host, n.operate("list", "--json"), alloc.ID, `"`+alloc.NetworkStatus.Address+`"`)
}

// refused waits until a job's allocation has failed with the phrase. Nomad tries an ADD three times, with pauses.
func (n *node) refused(jobID, phrase string) {
	n.T.Helper()
	agent.Wait(n.Host, func() error {
		allocs, err := n.server.Allocs(jobID)
		if text := agent.Describe(allocs...); !strings.Contains(text, phrase) {
			return errors.Join(err, fmt.Errorf("Nomad has not refused %s with %q:\n%s", jobID, phrase, text))
		}
		return nil
	})
}
