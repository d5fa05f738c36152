package hosts

import (
	"fmt"
	"slices"
	"strings"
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

		d.stop()
		d.start()
		for port, alloc := range allocs {
			d.serveInTask(alloc).StopServing()
			h.LAN.Misses(lab.HostV4, port)
		}
		h.finds("allocation-cut-off")
		h.await(func() error { // the kernel takes its time over the old namespaces
			h.operate("repair")
			h.operate("gc")
			if list := h.operate("list", "--json"); strings.Contains(list, "containerID") {
				return fmt.Errorf("gc has left %s", list)
			}
			return nil
		})
		findings := slices.DeleteFunc(h.doctor(), func(f finding) bool { return f.Code != "allocation-cut-off" })
		equal(h, "allocations that are cut off", len(findings), len(allocs))
		for port, alloc := range allocs {
			at := slices.IndexFunc(findings, func(f finding) bool { return f.Fix == "nomad alloc stop "+alloc.ID })
			if at < 0 || findings[at].Severity != "error" {
				h.T.Fatalf("after gc, doctor has no error with the cure for %s: %+v", alloc.JobID, findings)
			}
			h.Must(n.server.Command("alloc", "stop", "-detach", alloc.ID).Run())
			answers(n.server.Running(alloc.JobID, 1)[0], port)
		}
		for _, alloc := range allocs {
			h.await(func() error { // the old pause container outlasts its task
				if left := h.run("docker", "ps", "--quiet", "--filter", "name="+alloc.ID); left != "" {
					return fmt.Errorf("containers of %s still run", alloc.ID)
				}
				return nil
			})
		}
		h.healthy()

		for _, alloc := range allocs {
			n.server.StopJob(alloc.JobID)
		}
		h.awaitNoContainer()
	})
}
