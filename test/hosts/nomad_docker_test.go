package hosts

import (
	"fmt"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

// dockerJob returns a job whose one task idles in Docker, and is restarted if it ends.
func dockerJob(id, mode string) *api.Job {
	job := agent.Job(id, mode, 1)
	group := job.TaskGroups[0]
	group.RestartPolicy = &api.RestartPolicy{Attempts: new(100), Delay: new(time.Second), Interval: new(time.Hour)}
	group.Tasks[0].Driver, group.Tasks[0].Config = "docker", nil
	group.Tasks[0].SetConfig("image", agent.PauseImage)
	return job
}

// serveInTask starts the lab's servers in the namespace that an allocation's task is in.
func (d *dockerd) serveInTask(alloc *api.Allocation) *lab.Netns {
	d.T.Helper()
	var pid string
	d.await(func() (err error) {
		if pid, err = d.try("docker", "inspect", "--format", "{{.State.Pid}}", "task-"+alloc.ID); pid == "0" {
			return fmt.Errorf("the task of %s does not run", alloc.JobID)
		}
		return err
	})
	return d.serveIn(alloc.JobID, pid)
}

// Docker, not Nomad, makes these allocations' namespaces. A restart of dockerd
// replaces them with empty ones, and Nomad calls no plugin (nomad#19962).
func TestNomadDockerDriver(t *testing.T) {
	both(t, func(h *host) {
		h.Sysctl("net/ipv4/ip_forward", "0") // so that Docker sets FORWARD's policy to DROP
		d := h.startDocker()
		n := h.startNomad(agent.Config{Docker: dockerSocket, CNIPath: h.installDropIn()}, h.Shipped("bridge"))
		ports := map[string]int{"cni/apps": 8081, "bridge": 8082}
		answers := func(alloc *api.Allocation, port int) {
			n.recorded(alloc)
			task := d.serveInTask(alloc)
			defer task.StopServing()
			h.LAN.Reaches(lab.HostV4, port, task.Name)
			h.Reaches("127.0.0.1", port, task.Name)
			h.Reaches(alloc.NetworkStatus.Address, lab.Port, task.Name)
			task.Reaches(lab.FarV4, lab.Port, "far")
			h.LAN.Misses(lab.HostV4, lab.Port)
		}
		allocs := map[int]*api.Allocation{}
		for mode, port := range ports {
			allocs[port] = n.place(withPort(dockerJob(fmt.Sprint("job", port), mode), port))
			answers(allocs[port], port)
		}
		// A pause container for which Nomad has sent no ADD is as empty, and is no fault.
		const starting = "00000000-0000-4000-8000-000000000001"
		d.container("nomad_init_"+starting, "--network", "none", "--restart", "always", "--label", "com.hashicorp.nomad.alloc_id="+starting).StopServing()
		h.healthy()

		restart := func(meanwhile func()) {
			// Nomad fails an allocation whose restart delay ends while dockerd is down.
			n.client.Signal(syscall.SIGSTOP)
			d.stop()
			meanwhile()
			d.start()
			n.client.Signal(syscall.SIGCONT)
			for _, alloc := range allocs {
				d.serveInTask(alloc).StopServing()
			}
		}
		identities := func() string {
			return regexp.MustCompile(`"netns": ".*"`).ReplaceAllString(h.operate("list", "--json"), "")
		}
		before := identities()

		// Without the agent, gc keeps what repair will need.
		collect := func() {
			h.await(func() error { // the kernel takes its time over the old namespaces
				if list := h.operate("list"); strings.Contains(list, "alive") {
					return fmt.Errorf("not all are dead: %s", list)
				}
				return nil
			})
			equal(h, "gc", h.operate("gc"), "Nothing to remove.")
		}
		restart(func() { collect(); h.operate("repair") })
		collect()
		for port := range allocs {
			h.LAN.Misses(lab.HostV4, port)
		}
		cutOff := h.finds("allocation-cut-off")
		equal(h, "doctor's cure", fmt.Sprint(len(cutOff.Details), cutOff.Severity, cutOff.Fix), fmt.Sprint(len(allocs), "error", "nomad-bridge-cni repair"))
		contains(h, h.operate("repair", "--dry-run"), "new, empty namespace")
		contains(h, h.operate("repair"), "new, empty namespace")
		equal(h, "attachments after repair", identities(), before)
		for port, alloc := range allocs {
			answers(alloc, port)
		}
		h.healthy()

		// With it, nobody has to do anything.
		a := h.StartAgent()
		restart(func() {
			sweeps := a.Metric("agent_sweeps_total")
			h.Must(a.Signal(syscall.SIGHUP))
			a.AwaitMetric("agent_sweeps_total", sweeps+1)
		})
		a.AwaitMetric(`repair_changes_total{kind="namespace"}`, float64(len(allocs)))
		equal(h, "attachments after the agent's repair", identities(), before)
		for port, alloc := range allocs {
			answers(alloc, port)
			equal(h, "the allocation that runs", n.server.Running(alloc.JobID, 1)[0].ID, alloc.ID)
		}

		for _, alloc := range allocs {
			n.server.StopJob(alloc.JobID)
		}
		agent.AwaitNoContainer(h.Host)
	})
}
