package nomad

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"
)

// DeclaredService is a job's block for a service of Nomad's own registry. Its names may hold variables, like ${NOMAD_META_tier}.
type DeclaredService struct {
	Name, PortLabel string
	// IDPrefix starts the ID of its registration, which goes on with the name, a hyphen and the port's label.
	IDPrefix string
	// Task is empty for a service of the group that names none.
	Task   string
	Checks []DeclaredCheck
	// HasShutdownDelay means that its task runs on for a while after the service has been deregistered.
	HasShutdownDelay bool
}

// DeclaredCheck is one of a service's checks.
type DeclaredCheck struct {
	Name     string
	Interval time.Duration
}

// DeclaredServices returns those of an allocation. It returns none if the servers do not have it.
func (c *Client) DeclaredServices(ctx context.Context, id string) (declared []DeclaredService, err error) {
	alloc, err := c.readAllocation(ctx, id)
	if alloc == nil {
		return nil, err
	}
	if alloc.Job == nil || alloc.GetTaskGroup() == nil {
		return nil, fmt.Errorf("the servers show allocation %s without its task group", id)
	}
	add := func(blocks []*api.Service, owner, task string, hasDelay bool) {
		for _, block := range blocks {
			if block.Provider != "nomad" {
				continue
			}
			s := DeclaredService{
				Name: block.Name, PortLabel: block.PortLabel, IDPrefix: "_nomad-task-" + id + "-" + owner + "-",
				Task: task, HasShutdownDelay: hasDelay,
			}
			for _, check := range block.Checks {
				s.Checks = append(s.Checks, DeclaredCheck{Name: check.Name, Interval: check.Interval})
			}
			declared = append(declared, s)
		}
	}
	group := alloc.GetTaskGroup()
	add(group.Services, "group-"+alloc.TaskGroup, "", outlivesItsServices(group))
	for _, task := range group.Tasks {
		// A task's services are deregistered only after the group's delay, which is thus of no use to them.
		add(task.Services, task.Name, task.Name, task.ShutdownDelay > 0)
	}
	return declared, nil
}

// outlivesItsServices reports whether a group has a shutdown_delay, or each of its main tasks has.
func outlivesItsServices(group *api.TaskGroup) bool {
	if group.ShutdownDelay != nil && *group.ShutdownDelay > 0 {
		return true
	}
	stopsAtOnce := func(task *api.Task) bool { return task.Lifecycle == nil && task.ShutdownDelay == 0 }
	return !slices.ContainsFunc(group.Tasks, stopsAtOnce)
}

// CheckStatus is the outcome of a check's last run.
type CheckStatus string

// A check that has neither status has failed.
const (
	CheckPassed  CheckStatus = "success"
	CheckPending CheckStatus = "pending"
)

// CheckResult is what a client knows of one check.
type CheckResult struct {
	ID                   string
	Check, Service, Task string
	Status               CheckStatus
	// StatusCode is that of an HTTP check's answer, or 0.
	StatusCode int
	// Timestamp is the second in which the last run began.
	Timestamp int64
}

// CheckResults asks the client that runs an allocation, which needs no server for it. found is false if it
// does not have the allocation. A check that has not been set up yet has no result.
func (c *Client) CheckResults(ctx context.Context, id string) (results []CheckResult, found bool, err error) {
	var byID map[string]CheckResult
	err = c.do(ctx, "read the checks of allocation "+id, "read-job", func() error {
		_, err := c.api.Raw().Query("/v1/client/allocation/"+id+"/checks", &byID, query(ctx))
		found = err == nil
		// A proxy that passes only some paths has the same status, but other words.
		if statusOf(err) == http.StatusNotFound && strings.Contains(err.Error(), "Unknown allocation") {
			return nil
		}
		return err
	})
	for _, result := range byID {
		results = append(results, result)
	}
	slices.SortFunc(results, func(a, b CheckResult) int { return strings.Compare(a.ID, b.ID) })
	return results, found, err
}
