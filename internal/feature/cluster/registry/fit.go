package registry

import (
	"encoding/json"
	"slices"
	"sort"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad"
)

// workloadRoom is what a variable has for a workload. The rest is for the node itself.
const workloadRoom = nomad.MaxSize - 6<<10

// Fit returns a workload as a node's variable holds it, with the containers of each job joined. It
// leaves out the containers that do not fit, with their ports, and says how many they are. Those at
// the addresses of earlier, which the variable has now, are the last to be left out.
func Fit(whole topology.Workload, earlier []model.Container) (fitted topology.Workload, omitted int) {
	fitted = topology.Workload{Containers: byJob(whole.Containers), Ports: whole.Ports}
	if fits(fitted) {
		return fitted, 0
	}

	listed := topology.JobsByAddr(earlier)
	var old, fresh []model.Container
	for _, c := range whole.Containers {
		if _, wasListed := listed[c.Addrs[0]]; wasListed {
			old = append(old, c)
		} else {
			fresh = append(fresh, c)
		}
	}

	ordered := slices.Concat(old, fresh)
	kept := sort.Search(len(ordered), func(i int) bool { return !fits(only(ordered[:i+1], whole.Ports)) })
	return only(ordered[:kept], whole.Ports), len(ordered) - kept
}

func fits(w topology.Workload) bool {
	text, _ := json.Marshal(w) // Every field can be encoded.
	return len(text) <= workloadRoom
}

// only returns the workload of some containers, with those of the ports that lead to no other.
func only(containers []model.Container, ports topology.Ports) topology.Workload {
	jobs := topology.JobsByAddr(containers)
	leadsElsewhere := func(port model.MappedPort) bool {
		_, isKept := jobs[port.To.Addr()]
		return port.To.IsValid() && !isKept
	}
	return topology.Workload{Containers: byJob(containers), Ports: slices.DeleteFunc(slices.Clone(ports), leadsElsewhere)}
}

// byJob returns one item for each job, with the addresses of all its containers.
func byJob(containers []model.Container) (jobs []model.Container) {
	places := map[model.Job]int{}
	for _, c := range containers {
		at, known := places[c.Job]
		if !known {
			at = len(jobs)
			places[c.Job] = at
			jobs = append(jobs, model.Container{Job: c.Job})
		}
		jobs[at].Addrs = append(jobs[at].Addrs, c.Addrs...)
	}
	return jobs
}
