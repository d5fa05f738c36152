package hosts

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

func TestNomadExample(t *testing.T) {
	onExample(t, func(x *example) {
		web := x.tasks("web", 2)
		for _, task := range web {
			x.Sh(fmt.Sprintf("cp '%s'/* %s/", clientsDir(), task.dir))
		}
		x.checkResolvers(web)
		x.checkClosedPaths(web[0])
		x.checkHealth(web)
		x.checkRollingUpdate(web)
		x.checkLeastPrivilege()
		for _, n := range x.nodes {
			for _, f := range n.Doctor().Findings {
				if f.Severity == "error" || f.Code == "no-shutdown-delay" || f.Code == "services-nomad" {
					t.Errorf("doctor on %s finds %+v", n.Name, f)
				}
			}
		}
	})
}

// clientsDir has the programs of `make build/clients`.
func clientsDir() string { return filepath.Join(lab.Root(), "build", "clients") }

func (x *example) checkResolvers(web []task) {
	for _, task := range web {
		for resolver, command := range map[string]string{
			"glibc": "wget -q -O - http://%s/", "musl": "/local/fetch-musl %s", "Go": "/local/fetch-go http://%s/",
		} {
			both := fmt.Sprintf(command+"; "+command, "api", "api.shop.service.nomad")
			if out, err := task.try(both); strings.Count(out, "42 apples") != 2 {
				x.T.Errorf("with %s's resolver on %s: %v: %s", resolver, task.node.Name, err, out)
			}
		}
	}
}

// checkClosedPaths makes sure that a name opens nothing that the policy closes, and that the LAN reaches only the proxy.
func (x *example) checkClosedPaths(web task) {
	out, _ := web.try("timeout 1 wget -O - http://db/stock")
	if !strings.Contains(out, "Connecting to db (") || strings.Contains(out, "apples") {
		x.T.Errorf("the web tier should find the database's address, and get no answer: %s", out)
	}
	closed := []string{x.tasks("db", 1)[0].addr + ":5432"}
	for _, instance := range x.nodes[0].Service("api.shop").Instances {
		closed = append(closed, instance.Address)
	}
	for _, n := range x.nodes {
		x.Sh(fmt.Sprintf("ip route replace %s via %s", n.Subnets("mesh")[0], n.V4()))
	}
	for _, at := range closed {
		if out, err := x.try("timeout", "0.5", "busybox", "wget", "-O", "-", "http://"+at+"/health"); err == nil || strings.Contains(err.Error(), "404") {
			x.T.Errorf("the router reaches %s: %s", at, out)
		}
	}
}

// answering returns the allocations that answer some requests for the API, each from both nodes.
func (x *example) answering(web []task) (allocs []string) {
	x.T.Helper()
	for _, task := range web {
		// With two instances, one is missed once in 500 million runs.
		out, err := task.try("for i in $(seq 30); do wget -q -O - http://api/whoami || exit; done")
		if err != nil {
			x.T.Fatalf("a request from %s has failed: %v: %s", task.node.Name, err, out)
		}
		seen := slices.Compact(slices.Sorted(slices.Values(strings.Fields(out))))
		if allocs != nil && !slices.Equal(seen, allocs) {
			x.T.Errorf("one node reaches %q, and the other %q", allocs, seen)
		}
		allocs = seen
	}
	return allocs
}

// checkHealth makes the check of one of the API's instances fail and pass, while its server goes on answering.
func (x *example) checkHealth(web []task) {
	instances := x.tasks("api", 2)
	for _, task := range instances {
		x.Write(task.dir+"/whoami", task.alloc+"\n", 0o644)
	}
	expect := func(count int, states ...string) {
		x.T.Helper()
		for _, n := range x.nodes {
			n.AwaitStates("api.shop", states...)
		}
		got := x.answering(web)
		if len(got) != count || !slices.Contains(got, instances[0].alloc) {
			x.T.Errorf("with %q, these answer: %q", states, got)
		}
	}
	x.Must(os.Remove(instances[1].dir + "/health"))
	expect(1, "ready", "not-ready")
	x.Write(instances[1].dir+"/health", "ok\n", 0o644)
	expect(2, "ready", "ready")
}

// checkRollingUpdate replaces the API's instances under load. Nomad registers each new one before its container
// has started, so a request would fail if it got traffic before its check has passed. So would any that went to the
// instance that never gets ready.
func (x *example) checkRollingUpdate(web []task) {
	proxy := fmt.Sprint("http://", x.nodes[0].V4(), ":", examplePort, "/")
	loads := []func() []string{x.startLoad(x.Command, filepath.Join(clientsDir(), "fetch-go"), proxy, "200ms")}
	for _, task := range web {
		loads = append(loads, x.startLoad(task.node.Command, "docker", "exec", "--interactive", task.container, "/local/fetch-go", "http://api/health", "20ms"))
	}
	x.server.Submit(neverReady())
	for _, n := range x.nodes {
		n.AwaitStates("api.shop", "ready", "ready", "not-ready")
	}
	x.nomad("job", "run", "-detach", "-var", "version=2", examplePath("api.nomad.hcl"))
	agent.Wait(x.Host, func() error {
		deployment, _, err := x.server.API.Jobs().LatestDeployment("api", &api.QueryOptions{Namespace: "shop"})
		if err != nil || deployment == nil || deployment.JobVersion != 1 || deployment.Status != api.DeploymentStatusSuccessful {
			return errors.Join(err, fmt.Errorf("the deployment is %+v", deployment))
		}
		return nil
	})
	updated := x.tasks("api", 2)
	for i, stop := range loads {
		answers := stop()
		failed := slices.DeleteFunc(slices.Clone(answers), func(answer string) bool { return !strings.HasPrefix(answer, "FAILED") })
		x.T.Logf("%d of %d requests have failed", len(failed), len(answers))
		if len(failed) > 0 {
			x.T.Errorf("the first that have failed:\n%s", strings.Join(failed[:min(len(failed), 5)], "\n"))
		}
		// The load has lasted through the update.
		want := []string{updated[0].alloc, updated[1].alloc}
		if i == 0 {
			want = []string{examplePage + "1", examplePage + "2"}
		}
		for _, answer := range want {
			if !slices.Contains(answers, answer) {
				x.T.Errorf("none of %d requests has got %q", len(answers), answer)
			}
		}
	}
	x.server.StopJob(*neverReady().ID)
}

// neverReady returns a job with a further instance of the API, at whose port nothing listens.
func neverReady() *api.Job {
	job := agent.Job("never-ready", "cni/mesh", 1)
	job.Namespace = new("shop")
	group := job.TaskGroups[0]
	group.Networks[0].DynamicPorts = []api.Port{{Label: "http"}}
	group.Services = []*api.Service{{
		Provider: "nomad", Name: "api", PortLabel: "http",
		Checks: []api.ServiceCheck{{Type: "tcp", Interval: 2 * time.Second, Timeout: time.Second}},
	}}
	return job
}

// startLoad runs fetch-go until stop, which returns its answers. It waits for the first.
func (x *example) startLoad(command func(argv ...string) *exec.Cmd, argv ...string) (stop func() []string) {
	x.T.Helper()
	log, err := os.CreateTemp("", "load")
	x.Must(err)
	defer log.Close()
	cmd := command(argv...)
	cmd.Stdout = log
	input, err := cmd.StdinPipe()
	x.Must(err)
	x.Start(cmd)
	answers := func() []string {
		text, err := os.ReadFile(log.Name())
		x.Must(err)
		lines := strings.Split(string(text), "\n")
		return lines[:len(lines)-1]
	}
	x.await(func() error {
		if len(answers()) == 0 {
			return fmt.Errorf("%q has printed nothing", argv)
		}
		return nil
	})
	return func() []string {
		x.Must(input.Close())
		_ = cmd.Wait() // The sandbox's reaper may have been first.
		return answers()
	}
}
