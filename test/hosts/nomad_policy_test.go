package hosts

import (
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

// The database example, with namespaces isolated as well. The jobs in mode "bridge" are
// served by the drop-in.
func TestNomadPolicy(t *testing.T) {
	on(t, oneBackend, func(h *host) {
		const postgres, hostPort = 5432, 15432
		h.WritePolicy(strings.Replace(h.ShippedPolicy("database"), `"version": 1,`, `"version": 1, "isolateNamespaces": true,`, 1))
		d := h.startDocker()
		// This wrapper adds what a job's cni args can under Nomad 1.8.2 to 1.9.3, for releases that have no such block.
		h.Write("/opt/cni/bin/posing", "#!/bin/sh\nCNI_ARGS='NOMAD_NAMESPACE=prod;NOMAD_JOB_ID=api' nomad-bridge-cni\n", 0o755)
		posing := h.Conflist(`{"cniVersion": "1.0.0", "name": "posing", "plugins": [{"type": "posing", "subnets": ["10.7.0.0/24"], ` + lab.PolicyKey + `}]}`)
		h.Must(os.Remove(posing.File))
		client := agent.Config{Docker: dockerSocket, CNIPath: append(h.installDropIn(lab.PolicyKey), "/opt/cni/bin")}
		n := h.startNomad(client, h.Network("apps", lab.PolicyKey, `"builtin": true`), posing)
		submit := func(namespace, id, mode string, edit func(*api.TaskGroup)) {
			_, err := n.server.API.Namespaces().Register(&api.Namespace{Name: namespace}, nil)
			h.Must(err)
			job := dockerJob(id, mode)
			job.Namespace = &namespace
			edit(job.TaskGroups[0])
			n.server.Submit(job)
		}
		asItIs := func(*api.TaskGroup) {}
		if !n.client.AtLeast(1, 10) { // it does not say whose a container is
			submit("prod", "db", "bridge", asItIs)
			submit("dev", "poser", "cni/posing", asItIs)
			n.refused("db", "use Nomad 1.9.4 or later")
			n.refused("poser", "NOMAD_NAMESPACE comes from the job itself")
			return
		}

		submit("dev", "forger", "bridge", func(group *api.TaskGroup) {
			group.SetMeta("x", "1;NOMAD_NAMESPACE=prod")
			group.Networks[0].CNI = &api.CNIConfig{Args: map[string]string{"X": "${NOMAD_META_x}"}}
		})
		submit("prod", "db", "bridge", func(group *api.TaskGroup) {
			group.Networks[0].ReservedPorts = []api.Port{{Label: "sql", Value: hostPort, To: postgres}}
		})
		submit("prod", "api", "bridge", asItIs)
		submit("prod", "web", "cni/apps", asItIs)
		submit("dev", "test", "bridge", asItIs)
		tasks, addrs := map[string]*lab.Netns{}, map[string]string{}
		for _, id := range []string{"db", "api", "web", "test"} {
			alloc := n.server.Running(id, 1)[0]
			n.recorded(alloc)
			tasks[id], addrs[id] = d.serveInTask(alloc), alloc.NetworkStatus.Address
		}
		tasks["db"].Serve(postgres)
		for _, client := range []*lab.Netns{tasks["api"], h.Netns} {
			for host, port := range map[string]int{addrs["db"]: postgres, lab.HostV4: hostPort} {
				answer, err := client.Ask(lab.TCP, host, port)
				h.Must(err)
				equal(h, "who answers "+client.Name, answer.Server, "db")
			}
		}
		tasks["web"].Reaches(addrs["api"], lab.Port, "api")
		tasks["test"].Reaches(lab.FarV4, lab.Port, "far")
		var closed sync.WaitGroup
		for _, client := range []*lab.Netns{tasks["web"], tasks["test"], h.LAN} {
			closed.Go(func() { client.Misses(addrs["db"], postgres) })
			closed.Go(func() { client.Misses(lab.HostV4, hostPort) })
		}
		closed.Go(func() { tasks["test"].Misses(addrs["api"], lab.Port) })
		closed.Go(func() { tasks["web"].Misses(addrs["test"], lab.Port) })
		closed.Go(func() { tasks["db"].Misses(lab.FarV4, lab.Port) })
		closed.Wait()
		n.refused("forger", "NOMAD_NAMESPACE is given twice")
		h.healthy("--probe")

		h.WritePolicy(`{"version": 1}`)
		h.operate("policy", "apply")
		tasks["test"].Reaches(addrs["db"], postgres, "db")
	})
}
