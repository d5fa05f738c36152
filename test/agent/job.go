package agent

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/lab"
)

// Job returns a service job of one group, with count allocations in a network
// mode, whose raw_exec task runs argv or else sleeps. A failed allocation is
// neither restarted nor replaced, so that a test sees the failure.
func Job(id, mode string, count int, argv ...string) *api.Job {
	if len(argv) == 0 {
		argv = []string{"/bin/sleep", "infinity"}
	}
	task := api.NewTask("task", "raw_exec").SetConfig("command", argv[0]).SetConfig("args", argv[1:])
	task.Resources = &api.Resources{CPU: new(20), MemoryMB: new(32)}
	// Collecting logs takes one more Nomad process for each task.
	task.LogConfig = &api.LogConfig{Disabled: new(true), MaxFiles: new(1), MaxFileSizeMB: new(1)}
	group := api.NewTaskGroup("group", count).AddTask(task)
	group.Networks = []*api.NetworkResource{{Mode: mode}}
	group.EphemeralDisk = &api.EphemeralDisk{SizeMB: new(10)}
	group.RestartPolicy = &api.RestartPolicy{Attempts: new(0), Mode: new("fail")}
	group.ReschedulePolicy = &api.ReschedulePolicy{Attempts: new(0), Unlimited: new(false)}
	group.Update = &api.UpdateStrategy{MaxParallel: new(0)}
	group.Migrate = &api.MigrateStrategy{MinHealthyTime: new(time.Millisecond)}
	return &api.Job{ID: &id, Name: &id, Datacenters: []string{"*"}, TaskGroups: []*api.TaskGroup{group}}
}

// Advertising returns a job whose one idle allocation registers services, with no checks, at any address like "10.0.0.1:80".
func Advertising(id, at string, services ...string) *api.Job {
	job := Job(id, "host", 1)
	instance := netip.MustParseAddrPort(at)
	group := job.TaskGroups[0]
	for _, name := range services {
		group.Services = append(group.Services,
			&api.Service{Provider: "nomad", Name: name, Address: instance.Addr().String(), PortLabel: strconv.Itoa(int(instance.Port()))})
	}
	return job
}

// Submit registers a job and does not wait for it.
func (a *Agent) Submit(job *api.Job) {
	a.h.T.Helper()
	options := &api.WriteOptions{}
	if job.Namespace != nil {
		options.Namespace = *job.Namespace
	}
	_, _, err := a.API.Jobs().Register(job, options)
	a.h.Must(err)
}

// Allocs lists the allocations of the jobs with that ID, in any namespace.
func (a *Agent) Allocs(jobID string) ([]*api.AllocationListStub, error) {
	allocs, _, err := a.API.Allocations().List(&api.QueryOptions{Namespace: "*", Filter: fmt.Sprintf("JobID == %q", jobID)})
	return allocs, err
}

// Running waits until exactly count allocations of a job run and are meant to,
// and returns them. It ends the test if the job can no longer get there because
// allocations failed.
func (a *Agent) Running(jobID string, count int) []*api.Allocation {
	a.h.T.Helper()
	var running []*api.AllocationListStub
	Wait(a.h, func() error {
		allocs, err := a.Allocs(jobID)
		if err != nil {
			return err
		}
		running = nil
		for _, alloc := range allocs {
			switch {
			case alloc.DesiredStatus != api.AllocDesiredStatusRun:
			case alloc.ClientStatus == api.AllocClientStatusRunning:
				running = append(running, alloc)
			case alloc.ClientStatus == api.AllocClientStatusFailed && !a.reschedules(alloc):
				a.h.T.Fatalf("an allocation failed:\n%s", Describe(alloc))
			}
		}
		if len(running) != count {
			return fmt.Errorf("%d allocations of %s run, want %d:\n%s", len(running), jobID, count, Describe(allocs...))
		}
		return nil
	})
	full := make([]*api.Allocation, count)
	for i, stub := range running {
		var err error
		full[i], _, err = a.API.Allocations().Info(stub.ID, &api.QueryOptions{Namespace: stub.Namespace})
		a.h.Must(err)
	}
	return full
}

func (a *Agent) reschedules(stub *api.AllocationListStub) bool {
	alloc, _, err := a.API.Allocations().Info(stub.ID, &api.QueryOptions{Namespace: stub.Namespace})
	if err != nil {
		return true // the next look decides
	}
	policy := alloc.GetTaskGroup().ReschedulePolicy
	return policy != nil && (*policy.Unlimited || *policy.Attempts > 0)
}

// StopJob stops a job and waits until its clients report every allocation ended.
// Their DELs may still be to come.
func (a *Agent) StopJob(jobID string) {
	a.h.T.Helper()
	jobs, _, err := a.API.Jobs().List(&api.QueryOptions{Namespace: "*", Filter: fmt.Sprintf("ID == %q", jobID)})
	a.h.Must(err)
	for _, job := range jobs {
		_, _, err := a.API.Jobs().Deregister(job.ID, false, &api.WriteOptions{Namespace: job.Namespace})
		a.h.Must(err)
	}
	Wait(a.h, func() error {
		allocs, err := a.Allocs(jobID)
		for _, alloc := range allocs {
			if alloc.ClientStatus == api.AllocClientStatusPending || alloc.ClientStatus == api.AllocClientStatusRunning {
				return fmt.Errorf("not stopped:\n%s", Describe(alloc))
			}
		}
		return err
	})
}

// Netns returns the network namespace of an allocation on this client. Its
// servers answer with the allocation's ID, and keep it alive until StopServing.
func (a *Agent) Netns(allocID string) *lab.Netns {
	a.h.T.Helper()
	return a.Machine.NetnsAt(allocID, "/run/netns/"+allocID)
}

// Describe returns the state and task events of allocations, for a failure message.
func Describe(allocs ...*api.AllocationListStub) string {
	var text strings.Builder
	for _, alloc := range allocs {
		fmt.Fprintf(&text, "%s on %s: %s, desired %s\n", alloc.ID, alloc.NodeName, alloc.ClientStatus, alloc.DesiredStatus)
		for _, task := range alloc.TaskStates {
			for _, event := range task.Events {
				if alloc.ClientStatus != api.AllocClientStatusRunning {
					fmt.Fprintf(&text, "\t%s: %s\n", event.Type, event.DisplayMessage)
				}
			}
		}
	}
	return text.String()
}
