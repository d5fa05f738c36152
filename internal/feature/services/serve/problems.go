package serve

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/feature/services"
)

// problems holds those of each part of the feature.
type problems struct {
	mu     sync.Mutex
	byPart map[string][]services.Problem
	// written means that doctor's file has them. At first it may have an earlier agent's.
	written bool
}

func (p *problems) report(a duty.Agent, part string, current []services.Problem) {
	p.mu.Lock()
	defer p.mu.Unlock()
	earlier := p.byPart[part]
	if p.written && slices.Equal(earlier, current) {
		return
	}
	var fault error
	for _, problem := range current {
		if !slices.Contains(earlier, problem) {
			a.Log.Warn(problem.Cause, "fix", problem.Fix)
		}
		if !problem.Warning {
			fault = errors.Join(fault, fmt.Errorf("%s; %s", problem.Cause, problem.Fix))
		}
	}
	a.SetHealth(part, fault)

	if p.byPart == nil {
		p.byPart = map[string][]services.Problem{}
	}
	p.byPart[part] = slices.Clone(current)
	var all []services.Problem
	for _, name := range slices.Sorted(maps.Keys(p.byPart)) {
		all = append(all, p.byPart[name]...)
	}
	p.written = services.WriteProblems(all) == nil // If /run is full, the next report tries again.
	if !slices.Equal(earlier, current) {
		a.NoteActivity()
	}
}
