package nomad

import (
	"cmp"
	"context"
	"fmt"
	"net/http"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/internal/model"
)

// Placement returns nil if the servers know no such allocation. For one that the token may not read,
// the error wraps ErrHidden.
func (c *Client) Placement(ctx context.Context, id string) (*model.Placement, error) {
	alloc, err := c.readAllocation(ctx, id)
	if alloc == nil {
		return nil, err
	}
	p := &model.Placement{
		Job:       model.Job{Namespace: alloc.Namespace, ID: alloc.JobID, Group: alloc.TaskGroup, Alloc: id},
		TaskModes: map[string]string{},
		Stopped:   stateOf(alloc.ClientStatus, alloc.TaskStates) == Stopped,
	}
	if alloc.Job == nil || alloc.GetTaskGroup() == nil {
		return nil, fmt.Errorf("the servers show allocation %s without its task group", id)
	}
	group := alloc.GetTaskGroup()
	if len(group.Networks) > 0 { // Nomad sets up only the first.
		p.GroupMode = cmp.Or(group.Networks[0].Mode, "host")
	}
	for _, task := range group.Tasks {
		p.TaskModes[task.Name] = ""
		if mode := task.Config["network_mode"]; mode != nil {
			p.TaskModes[task.Name] = fmt.Sprint(mode)
		}
	}
	p.Job.Standalone, err = c.posesAsLaunch(ctx, p.Job, alloc.Job)
	if err != nil {
		return nil, err
	}
	return p, nil
}

// posesAsLaunch reports whether a job's ID names an ancestor that has not launched it. named and
// actual are the same job.
func (c *Client) posesAsLaunch(ctx context.Context, named model.Job, actual *api.Job) (bool, error) {
	parent, looksLaunched := named.Parent()
	if !looksLaunched {
		return false, nil
	}
	if actual.ParentID == nil || *actual.ParentID != parent.ID {
		return true, nil
	}
	if _, hasParent := parent.Parent(); !hasParent {
		return false, nil
	}
	var launcher *api.Job
	err := c.do(ctx, "read job "+parent.ID, "read-job", func() (err error) {
		options := query(ctx)
		options.Namespace = named.Namespace
		launcher, _, err = c.api.Jobs().Info(parent.ID, options)
		if statusOf(err) == http.StatusNotFound {
			return nil // A launch may outlive the job that launched it.
		}
		return err
	})
	if launcher == nil {
		return false, err
	}
	return c.posesAsLaunch(ctx, parent, launcher)
}

// SampleAllocations returns IDs of running allocations on any node, of the jobs in a namespace whose IDs
// contain a text. It returns one for each version of each task group, since the others are like it.
func (c *Client) SampleAllocations(ctx context.Context, namespace, text string) (ids []string, err error) {
	var list []*api.AllocationListStub
	err = c.do(ctx, "list the allocations of namespace "+namespace, "read-job", func() (err error) {
		options := query(ctx)
		options.Namespace = namespace
		options.Filter = fmt.Sprintf(`ClientStatus == "running" and JobID contains %q`, text)
		list, _, err = c.api.Allocations().List(options)
		return err
	})
	type kind struct {
		group   model.Job
		version uint64
	}
	seen := map[kind]bool{}
	for _, alloc := range list {
		k := kind{model.Job{ID: alloc.JobID, Group: alloc.TaskGroup}.Root(), alloc.JobVersion}
		if !seen[k] {
			seen[k] = true
			ids = append(ids, alloc.ID)
		}
	}
	return ids, err
}
