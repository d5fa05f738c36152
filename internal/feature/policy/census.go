package policy

import (
	"context"
	"encoding/json"
	"fmt"
	"os/exec"
	"slices"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// CensusCommand is the command of the agent's program that prints a Census.
const CensusCommand = "allocations"

// Census is what Nomad says of the allocations that run on this node.
type Census struct {
	Allocations []model.Placement `json:"allocations"`
	// Failure says why the list may lack some. It is empty if the list is whole.
	Failure string `json:"failure,omitempty"`
}

// CensusTaker is what takes a census in a program that can talk to Nomad.
type CensusTaker interface {
	Census(context.Context, *reconcile.Host) Census
}

// census asks Nomad, so it is only for a host that has a policy.
func (f Feature) census(ctx context.Context, h *reconcile.Host) Census {
	if f.CensusTaker != nil {
		return f.CensusTaker.Census(ctx, h)
	}
	return askAgentProgram(ctx, h.Where)
}

// askAgentProgram takes a census in a program that has no HTTP client. The agent need not be running.
// If jobs are named, as NAMESPACE/JOB, the census also has a sample of their allocations on other nodes.
func askAgentProgram(ctx context.Context, where conflist.Locations, jobs ...string) Census {
	program, err := duty.FindProgram(where.PluginDirs)
	if err != nil {
		return Census{Failure: err.Error()}
	}
	args := slices.Concat([]string{CensusCommand}, where.NomadArgs(), where.ConflistArgs(), []string{"--"}, jobs)
	out, err := exec.CommandContext(ctx, program, args...).Output()
	var census Census
	if err == nil {
		err = json.Unmarshal(out, &census)
	}
	if err != nil {
		return Census{Failure: fmt.Sprintf("%s %s: %v", program, CensusCommand, err)}
	}
	return census
}
