package follow

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"nomad-bridge-cni/internal/feature/services"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/nomad"
)

// source is a kind of work that can fail. Those that come first explain the faults of the later ones.
type source int

const (
	ofRegistry source = iota
	ofReports
	ofOwnReport
	ofChecks
	sources
)

// consequence says what a fault in this work means.
func (s source) consequence() string {
	return [sources]string{
		ofRegistry:  "the agent cannot follow Nomad's services, so they stay as they were",
		ofReports:   "the agent cannot learn which instances on other nodes are ready",
		ofOwnReport: "the agent cannot tell other nodes which instances here are ready",
		ofChecks:    "the agent cannot learn which instances here are ready",
	}[s]
}

const readJobFix = `give the token namespace "*" { capabilities = ["read-job"] }, and the same capability in each namespace ` +
	`that its policy names`

// problems gathers what the loops cannot overcome, and tells the keeper of each change. It is safe for concurrent use.
type problems struct {
	keeper Keeper

	mu     sync.Mutex
	faults [sources]error
	// refused are the namespaces whose jobs the token cannot read. hasUnnamed means that some such namespace exists,
	// although refused may be empty because the token cannot see its name.
	refused    []string
	hasUnnamed bool
	// unreported counts the instances for which this node's report has no room.
	unreported int
	told       []services.Problem
}

// setFault takes the outcome of the latest attempt, which may be nil. The text of a lasting fault varies, as with
// the port of each connection, so the first stays for as long as the fix is the same.
func (p *problems) setFault(s source, err error) {
	p.change(func() {
		earlier := p.faults[s]
		lasts := earlier != nil && err != nil && problemOf(s, earlier).Fix == problemOf(s, err).Fix
		if !lasts {
			p.faults[s] = err
		}
	})
}

func (p *problems) setHidden(refused []string, hasUnnamed bool) {
	p.change(func() {
		p.refused = refused
		p.hasUnnamed = hasUnnamed
	})
}

func (p *problems) setUnreported(count int) { p.change(func() { p.unreported = count }) }

func (p *problems) change(edit func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	edit()
	all := p.list()
	if slices.Equal(all, p.told) {
		return
	}
	p.told = all
	p.keeper.SetProblems(all)
}

func (p *problems) list() (all []services.Problem) {
	for s, err := range p.faults {
		if err != nil {
			all = append(all, problemOf(source(s), err))
			break
		}
	}
	warn := func(cause, fix string) {
		all = append(all, services.Problem{Code: services.NomadProblem, Cause: cause, Fix: fix, Warning: true})
	}
	if len(p.refused) > 0 {
		warn(fmt.Sprintf("the token cannot read the jobs of namespace %.200s, so the services there have no names", strings.Join(p.refused, ", ")), readJobFix)
	} else if p.hasUnnamed {
		warn("the token cannot read the jobs of every namespace, so some services may have no names", readJobFix)
	}
	if p.unreported > 0 {
		warn(fmt.Sprintf("other nodes are told of only %d of this node's instances, and not of %d more", mostReported, p.unreported),
			"spread the services over more nodes")
	}
	return all
}

func problemOf(s source, err error) services.Problem {
	problem := services.Problem{Code: services.NomadProblem, Fix: readJobFix}
	text := strings.ReplaceAll(cnierr.Message(err), "\n", ": ")
	_, namesItsFix := errors.AsType[nomad.ConfigError](err)
	switch end := strings.LastIndex(text, "; "); {
	case errors.Is(err, nomad.ErrUnreachable) || errors.Is(err, nomad.ErrConflict):
		problem.Fix = "check that Nomad's client and servers run; the agent goes on by itself once they answer"
		problem.Warning = true
	case namesItsFix && end >= 0:
		problem.Fix = text[end+len("; "):]
		text = text[:end]
	}
	problem.Cause = s.consequence() + ": " + text
	return problem
}
