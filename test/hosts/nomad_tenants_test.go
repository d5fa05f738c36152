package hosts

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

// tenantsBlock returns the block of docs/guides/tenants.md that starts with a text.
func (h *host) tenantsBlock(start string) string {
	h.T.Helper()
	page, err := os.ReadFile(filepath.Join(lab.Root(), "docs", "guides", "tenants.md"))
	h.Must(err)
	block := regexp.MustCompile("(?s)```\\w+\n(" + regexp.QuoteMeta(start) + ".*?)```").FindSubmatch(page)
	if block == nil {
		h.T.Fatalf("docs/guides/tenants.md has no block that starts with %q", start)
	}
	return string(block[1])
}

// addTenant makes the page's namespace "acme", and a namespace "prod" that has no limits. It skips the
// test under a Nomad that does not say whose a container is.
func (n *node) addTenant() {
	n.T.Helper()
	if !n.client.AtLeast(1, 10) {
		n.T.Skip("this Nomad is too old for a policy")
	}
	// The guide's network is a cluster's, and these tests have one node.
	n.Write("/run/lab/acme.hcl", strings.Replace(n.tenantsBlock(`name = "acme"`), "cni/mesh", "cni/apps", 1), 0o644)
	if out, err := n.server.Command("namespace", "apply", "/run/lab/acme.hcl").CombinedOutput(); err != nil {
		n.T.Fatalf("%v: %s", err, out)
	}
	_, err := n.server.API.Namespaces().Register(&api.Namespace{Name: "prod"}, nil)
	n.Must(err)
}

// in puts a job into a namespace. With an empty mode, it also takes the job's network block away.
func in(namespace string, job *api.Job) *api.Job {
	job.Namespace = &namespace
	if job.TaskGroups[0].Networks[0].Mode == "" {
		job.TaskGroups[0].Networks = nil
	}
	return job
}

// tenantTask returns a job of acme on the policy's network, whose Docker task has one more setting.
func tenantTask(id, key, value string) *api.Job {
	job := in("acme", dockerJob(id, "cni/apps"))
	job.TaskGroups[0].Tasks[0].SetConfig(key, value)
	return job
}

// The recipe of docs/guides/tenants.md, as it is written there.
func TestNomadTenantsAreHeldToThePolicy(t *testing.T) {
	on(t, oneBackend, func(h *host) {
		h.WritePolicy(h.ShippedPolicy("tenants"))
		h.Write("/usr/local/sbin/runc-tenants", h.tenantsBlock("#!/bin/sh"), 0o755)
		h.Write("/etc/docker/daemon.json", h.tenantsBlock("{\n  \"runtimes\""), 0o644)
		d := h.startDocker()
		// A plugin's block replaces any earlier one, so it must repeat the sandbox's settings.
		own := fmt.Sprintf("config {\ninfra_image = %q\ngc { image = false }", agent.PauseImage)
		plugin := strings.Replace(h.tenantsBlock(`plugin "docker"`), "config {", own, 1)
		n := h.startNomad(agent.Config{Docker: dockerSocket, HCL: plugin}, h.Network("apps", lab.PolicyKey, `"builtin": true`))
		n.addTenant()

		n.server.Submit(in("acme", dockerJob("web", "cni/apps")))
		db, web := n.place(in("prod", dockerJob("db", "cni/apps"))), n.server.Running("web", 1)[0]
		d.serveInTask(db)
		h.Reaches(db.NetworkStatus.Address, lab.Port, "db")
		task := d.serveInTask(web)
		task.Reaches(lab.FarV4, lab.Port, "far")
		task.Misses(db.NetworkStatus.Address, lab.Port)

		for _, job := range []*api.Job{dockerJob("host", "host"), dockerJob("other", "bridge"), agent.Job("exec", "", 1)} {
			_, _, err := n.server.API.Jobs().Register(in("acme", job), &api.WriteOptions{Namespace: "acme"})
			contains(h, fmt.Sprint(err), `not allowed in namespace "acme"`)
		}
		const byRuntime = "the group needs a network block"
		relabelled := tenantTask("relabelled", "network_mode", "container:nomad_init_"+db.ID)
		relabelled.TaskGroups[0].Tasks[0].SetConfig("labels", []map[string]string{{"com.hashicorp.nomad.alloc_id": db.ID}})
		refusals := map[*api.Job]string{
			in("acme", dockerJob("bare", "")):               byRuntime,
			tenantTask("hosted", "network_mode", "host"):    byRuntime,
			tenantTask("bridged", "network_mode", "bridge"): byRuntime,
			relabelled:                               byRuntime,
			tenantTask("prying", "pid_mode", "host"): byRuntime,
			tenantTask("plain", "runtime", "runc"):   "is not allowed",
		}
		for job := range refusals {
			job.TaskGroups[0].RestartPolicy = &api.RestartPolicy{Attempts: new(0), Mode: new("fail")}
			n.server.Submit(job)
		}
		for job, phrase := range refusals {
			n.refused(*job.ID, phrase)
		}
		// With no ACLs, doctor needs no setting to see that nothing is left outside.
		h.await(func() error { return h.lacksFindings("policy-bypassed", "policy-unchecked") })
		d.container("manual", "--network", "host")
	})
}

// lacksFindings returns an error if doctor finds any of the codes.
func (h *host) lacksFindings(codes ...string) error {
	for _, f := range h.doctor() {
		if slices.Contains(codes, f.Code) {
			return fmt.Errorf("doctor finds %+v", f)
		}
	}
	return nil
}

// startNomadWithACLs is startNomad for a Nomad that asks for tokens.
func (h *host) startNomadWithACLs(networks ...*lab.Network) *node {
	h.T.Helper()
	n := &node{host: h, server: agent.StartServer(h.Host, agent.Config{HCL: agent.ACLOn + agent.Patient})}
	client := agent.Config{Docker: dockerSocket, Interface: lab.Uplink, HCL: agent.ACLOn, Token: agent.BootstrapACL(n.server)}
	for _, network := range networks {
		client.Conflists = append(client.Conflists, string(network.List.Bytes))
	}
	n.client = agent.StartClient(h.Host, client, n.server)
	agent.Ready(n.client)
	return n
}

// Without the recipe's runtime, jobs get round the policy or pose as others, and each is found.
func TestNomadJobsOutsideThePolicyAreFound(t *testing.T) {
	on(t, oneBackend, func(h *host) {
		h.WritePolicy(`{"version": 1, "mayRunOutside": [{"namespace": "prod", "job": "exporter"}], "rules": [
			{"select": {"namespace": "acme"}, "egress": []},
			{"select": {"namespace": "prod", "job": "db"}, "ingress": [{"from": [{"namespace": "prod", "job": "api"}]}]}]}`)
		h.startDocker()
		n := h.startNomadWithACLs(h.Network("apps", lab.PolicyKey, `"builtin": true`), h.Network("open", `"bridge": "br7", "subnets": ["10.7.0.0/24"]`))
		n.addTenant()

		poser := in("prod", agent.Job("a;b", "cni/apps", 1))
		poser.TaskGroups[0].Networks[0].CNI = &api.CNIConfig{Args: map[string]string{"NOMAD_JOB_ID": "api"}}
		falseChild := in("prod", agent.Job("api/periodic-17", "cni/apps", 1))
		falseChild.ParentID = new("api")
		jobs := []*api.Job{
			in("prod", agent.Job("db", "cni/apps", 1)), poser, falseChild,
			in("acme", dockerJob("bare", "")), tenantTask("overriding", "network_mode", "host"),
			in("prod", agent.Job("hosted", "host", 1)), in("prod", agent.Job("elsewhere", "cni/open", 1)),
			in("prod", agent.Job("exporter", "host", 1)), in("default", agent.Job("unlimited", "", 1)),
		}
		for _, job := range jobs {
			n.server.Submit(job)
		}
		launcher := in("prod", agent.Job("api", "cni/apps", 1))
		launcher.Type, launcher.ParameterizedJob = new("batch"), &api.ParameterizedJobConfig{}
		launcher.TaskGroups[0].Update, launcher.TaskGroups[0].Migrate = nil, nil
		n.server.Submit(launcher)
		launch, _, err := n.server.API.Jobs().Dispatch("api", nil, nil, "", &api.WriteOptions{Namespace: "prod"})
		h.Must(err)
		allocs := map[string]*api.Allocation{"child": n.server.Running(launch.DispatchedJobID, 1)[0]}
		for _, job := range jobs {
			allocs[*job.ID] = n.server.Running(*job.ID, 1)[0]
		}

		// With no token, or one that lacks a namespace, there is no all-clear.
		contains(h, h.finds("policy-unchecked").Fix, "read-job")
		h.T.Setenv("NOMAD_TOKEN", n.server.TokenWith("partial", `namespace "acme" { capabilities = ["read-job"] }`))
		contains(h, h.finds("policy-unchecked").Details[0], "NOMAD_TOKEN needs read-job")
		equal(h, "the allocations found with a token for acme", len(h.finds("policy-bypassed").Details), 2)

		token := n.server.TokenWith("census", agent.DocumentedPolicy(h.Host, "tenants.md"))
		h.T.Setenv("NOMAD_TOKEN", token)
		bypassed := h.finds("policy-bypassed")
		equal(h, "the severity", bypassed.Severity, "error")
		equal(h, "the allocations outside", len(bypassed.Details), 4)
		contains(h, strings.Join(bypassed.Details, "\n"), "acme/bare/group: its group has no network block",
			`acme/overriding/group: its task "task" has network_mode "host"`,
			`prod/hosted/group: its group has the network mode "host"`, `prod/elsewhere/group: its group has the network mode "cni/open"`)
		misnamed := h.finds("policy-misnamed").Details
		equal(h, "the allocations that pose as api", len(misnamed), 2)
		contains(h, strings.Join(misnamed, "\n"), allocs["a;b"].ID, allocs["api/periodic-17"].ID)
		contains(h, h.operate("list", "--prometheus"), `policy_outside_allocations{file="`+lab.PolicyFile+`"} 4`)
		h.Must(os.Unsetenv("NOMAD_TOKEN"))

		// A cluster network's token serves as well.
		h.Write("/run/lab/token", token, 0o600)
		mesh := h.Network("mesh", `"cluster": {"ranges": [{"subnet": "10.64.0.0/12", "nodePrefix": 24}], "nomad": {"tokenFile": "/run/lab/token"}}`)
		h.Must(h.lacksFindings("policy-unchecked"))
		h.Must(os.Remove(mesh.File))

		// The agent gives the posers their true names, which ends what they had opened.
		db := allocs["db"].NetworkStatus.Address
		n.client.Netns(allocs["db"].ID).Serve(lab.Port)
		stolen, err := n.client.Netns(allocs["a;b"].ID).Dial(lab.UDP, db, lab.Port, 0)
		h.Must(err)
		defer stolen.Close()
		_, err = lab.Exchange(stolen, 10*time.Second)
		h.Must(err)
		a := h.StartAgent("--nomad-address", n.client.URL(), "--nomad-token-file", "/run/lab/token", "--interval", "1s")
		a.AwaitMetric("policy_outside_allocations", 4)
		a.AwaitMetric("policy_allocations_checked", 1)
		h.await(func() error {
			if renamed := strings.Count(a.Log(), "gave a container its true identity"); renamed != 2 {
				return fmt.Errorf("the agent has renamed %d containers", renamed)
			}
			return nil
		})
		h.Must(h.lacksFindings("policy-misnamed", "policy-unchecked"))
		n.client.Netns(allocs["child"].ID).Reaches(db, lab.Port, allocs["db"].ID)
		n.client.Netns(allocs["a;b"].ID).Misses(db, lab.Port)
		n.client.Netns(allocs["api/periodic-17"].ID).Misses(db, lab.Port)
		if _, err := lab.Exchange(stolen, time.Second/2); err == nil {
			h.T.Error("a connection that was opened under a false name goes on")
		}

		for _, name := range []string{"acme/bare", "acme/overriding", allocs["overriding"].ID[:8]} {
			answer := h.operate("policy", "explain", name, "prod/db", "80/tcp")
			if !strings.HasPrefix(answer, "outside the policy: acme/") || strings.Contains(answer, "denied") {
				h.T.Errorf("explain says of %s:\n%s", name, answer)
			}
		}
		// From a node that does not have the allocation, as this one looks with its directories hidden.
		allocDir := filepath.Join(n.client.Dir, "data", "alloc")
		contains(h, h.run("unshare", "--mount", "sh", "-c", `mount -t tmpfs tmpfs "$0" && "$1" policy explain acme/bare prod/db 80/tcp`,
			allocDir, lab.Binary()), "outside the policy: acme/bare")

		n.server.StopJob("hosted")
		h.await(func() error {
			if outside := a.Metric("policy_outside_allocations"); outside != 3 {
				return fmt.Errorf("the agent counts %v allocations outside after one of 4 has stopped", outside)
			}
			return nil
		})
	})
}
