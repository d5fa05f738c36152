package nomad

import (
	"encoding/json"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

// An allocation that is stopping when its agent restarts gets no DEL, so it keeps its
// address and its ports.
func TestStoppedWithoutDEL(t *testing.T) {
	onHost(t, func(n *node) {
		n.addNetwork(n.Network("apps", `"portConflict": "refuse"`))
		n.secure()
		n.start()
		onPort := func(job *api.Job) *api.Job {
			job.TaskGroups[0].Networks[0].ReservedPorts = []api.Port{{Label: "http", Value: 8080, To: lab.Port}}
			job.TaskGroups[0].Tasks[0].KillTimeout = new(30 * time.Second)
			return job
		}
		awaitFile := func(name string) {
			agent.Wait(n.Host, func() error { _, err := n.Try("test -e /run/lab/" + name); return err })
		}
		old := n.run(onPort(agent.Job("slow", string(apps), 1, "/bin/sh", "-c",
			"trap 'touch /run/lab/stopping' INT TERM; touch /run/lab/started; until test -e /run/lab/end; do sleep 0.1; done")))[0]
		awaitFile("started")
		equal(n, "idle while it runs", n.idleAllocations(), "")

		_, _, err := n.server.API.Jobs().Deregister("slow", false, nil)
		n.Must(err)
		awaitFile("stopping")
		n.client.Kill()
		n.Sh("touch /run/lab/end")
		n.resume()
		n.server.StopJob("slow")
		bystander := n.run(agent.Job("bystander", string(apps), 1))[0]
		idle := n.idleAllocations()
		if !strings.Contains(idle, old.ID) || strings.Contains(idle, bystander.ID) || !strings.Contains(idle, "ip netns delete ID") {
			t.Fatalf("doctor says %q, want %s and its cure", idle, old.ID)
		}

		// Our agent waits until no process is in the namespace.
		leave := n.Start(n.client.Netns(old.ID).Command("sh", "-c", "touch /run/lab/entered; exec sleep 1000"))
		awaitFile("entered")
		other := n.Network("other", `"bridge": "other0", "subnets": ["10.9.0.0/24"]`)
		unknown := other.Add(n.Container("00000000-0000-4000-8000-000000000000"))
		const tokenFile = "/run/lab/token"
		n.Write(tokenFile, n.server.TokenWith("agent", `namespace "default" { capabilities = ["read-job"] }`), 0o600)
		ours := n.StartAgent("--interval", "1s", "--nomad-address", n.client.URL(), "--nomad-token-file", tokenFile,
			"--nomad-ca-file", agent.CAFile, "--nomad-cert-file", agent.CertFile, "--nomad-key-file", agent.KeyFile)
		ours.AwaitMetric("agent_sweeps_total", 1)
		time.Sleep(time.Second)
		equal(n, "reclaims while a process is there", ours.Metric("reclaims_total"), 0)
		leave()
		agent.Wait(n.Host, func() error {
			if n.attachments()[old.ID] != (attachment{}) {
				return errors.New("the agent has left the allocation")
			}
			return nil
		})
		ours.AwaitMetric("reclaims_total", 1)
		other.Check(unknown) // it has no process either, but Nomad does not know it
		equal(n, "reclaims", ours.Metric("reclaims_total"), 1)
		other.Del(unknown)
		heir := n.run(onPort(agent.Job("heir", string(apps), 1)))[0]
		n.serves(bystander, heir)
		n.client.Netns(heir.ID).Serve(lab.Port)
		n.LAN.Reaches(lab.HostV4, 8080, heir.ID)
	})
}

// idleAllocations returns the details and the fix of doctor's finding, or "".
func (n *node) idleAllocations() string {
	n.T.Helper()
	var report struct {
		Findings []struct {
			Code, Fix string
			Details   []string
		}
	}
	n.Must(json.Unmarshal([]byte(n.operate("doctor --json")), &report))
	for _, f := range report.Findings {
		if f.Code == "allocation-idle" {
			return strings.Join(append(f.Details, f.Fix), "\n")
		}
	}
	return ""
}
