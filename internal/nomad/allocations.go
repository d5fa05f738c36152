package nomad

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"strings"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
)

// State is what Nomad knows of an allocation.
type State string

// No state proves that an address is free. Only the holder's own node can see that.
const (
	// Running covers one that is starting, or whose tasks are still being stopped.
	Running State = "running"
	// Stopped is the report of the allocation's own client that every task has ended.
	// The interface answers until the DEL, which a client that restarts meanwhile never sends.
	Stopped State = "stopped"
	// Disconnected is one on a silent node, which may resume it.
	Disconnected State = "disconnected"
	// Lost is one that the servers have given up on. Its node may still run it.
	Lost State = "lost"
	// Forgotten is one that the servers do not show. They collect lost allocations
	// as well as stopped ones, and hide those that the token may not read.
	Forgotten State = "forgotten"
)

// Allocation holds the parts of a Nomad allocation that we use.
type Allocation struct {
	Namespace, JobID string
	// Meta is the job's meta block, overlaid with the group's, with the
	// allocation's index in place of ${NOMAD_ALLOC_INDEX}.
	Meta  map[string]string
	State State
}

var allocationIndex = regexp.MustCompile(`\[(\d+)\]$`)

// ErrHidden is wrapped by the error for an allocation that the token may not read.
var ErrHidden = cnierr.Config.Errorf("needs read-job in its namespace")

// readAllocation returns nil beside any error, and if id is not that of an allocation.
func (c *Client) readAllocation(ctx context.Context, id string) (*api.Allocation, error) {
	if !model.IsAllocation(id) {
		return nil, nil
	}
	var alloc *api.Allocation
	var hidden bool
	err := c.do(ctx, "read allocation "+id, "read-job", func() (err error) {
		alloc, _, err = c.api.Allocations().Info(id, query(ctx))
		// Nomad answers with the status of an outage, so only the words tell.
		hidden = statusOf(err) == http.StatusInternalServerError && strings.Contains(err.Error(), "Unknown allocation")
		switch {
		case hidden:
			return nil
		case statusOf(err) == http.StatusNotFound:
			return c.reachesServers(ctx)
		}
		return err
	})
	if hidden {
		return nil, fmt.Errorf("cannot read allocation %s: the token in %s %w", id, c.names.TokenFile, ErrHidden)
	}
	return alloc, err
}

// Allocation returns nil if id is not that of an allocation. It fails for one that
// the token may not read.
func (c *Client) Allocation(ctx context.Context, id string) (*Allocation, error) {
	alloc, err := c.readAllocation(ctx, id)
	if alloc == nil {
		return nil, err
	}
	meta := map[string]string{}
	if alloc.Job != nil {
		maps.Copy(meta, alloc.Job.Meta)
		if group := alloc.Job.LookupTaskGroup(alloc.TaskGroup); group != nil {
			maps.Copy(meta, group.Meta)
		}
	}
	if index := allocationIndex.FindStringSubmatch(alloc.Name); index != nil {
		for key, value := range meta {
			meta[key] = strings.ReplaceAll(value, "${NOMAD_ALLOC_INDEX}", index[1])
		}
	}
	return &Allocation{alloc.Namespace, alloc.JobID, meta, stateOf(alloc.ClientStatus, alloc.TaskStates)}, nil
}

// reachesServers tells a true "not found" from an empty answer, which has the same status.
func (c *Client) reachesServers(ctx context.Context) error {
	var leader string
	if _, err := c.api.Raw().Query("/v1/status/leader", &leader, query(ctx)); err != nil || leader != "" {
		return err
	}
	return errEmptyAnswer
}

// stateOf goes by what the client reported, and never by what the servers desire.
func stateOf(clientStatus string, tasks map[string]*api.TaskState) State {
	switch clientStatus {
	case api.AllocClientStatusLost:
		return Lost
	case api.AllocClientStatusUnknown:
		return Disconnected
	case api.AllocClientStatusComplete, api.AllocClientStatusFailed:
		// An allocation is "failed" as soon as one task is, while the others still run.
		for _, task := range tasks {
			if task == nil || task.State != "dead" {
				return Running
			}
		}
		if len(tasks) > 0 {
			return Stopped
		}
	}
	return Running
}

// State returns the state of one allocation.
func (c *Client) State(ctx context.Context, id string) (State, error) {
	alloc, err := c.Allocation(ctx, id)
	switch {
	case errors.Is(err, ErrHidden):
		return Forgotten, nil
	case alloc == nil:
		return Forgotten, err
	}
	return alloc.State, nil
}

// Stopped returns the IDs of all allocations whose state is Stopped.
func (c *Client) Stopped(ctx context.Context) (map[string]bool, error) {
	states, err := c.states(ctx, `ClientStatus == "complete" or ClientStatus == "failed"`)
	stopped := map[string]bool{}
	for id, state := range states {
		if state == Stopped {
			stopped[id] = true
		}
	}
	return stopped, err
}

// States returns the state of every allocation that is not forgotten.
func (c *Client) States(ctx context.Context) (map[string]State, error) { return c.states(ctx, "") }

func (c *Client) states(ctx context.Context, filter string) (map[string]State, error) {
	states := map[string]State{}
	err := c.do(ctx, "list allocations", "read-job", func() error {
		options := query(ctx)
		options.Namespace = api.AllNamespacesNamespace
		options.Filter = filter
		list, meta, err := c.api.Allocations().List(options)
		for _, alloc := range list {
			states[alloc.ID] = stateOf(alloc.ClientStatus, alloc.TaskStates)
		}
		_, err = indexOf(meta, err)
		return err
	})
	return states, err
}
