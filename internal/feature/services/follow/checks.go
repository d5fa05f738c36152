package follow

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/nomad"
)

const (
	// A client cannot be asked to wait for a result, so it is polled with this pause while one is due.
	shortestPollPause = 200 * time.Millisecond
	// longestPollPause is how long a check that an update in place has added may go unnoticed.
	longestPollPause = 10 * time.Second
	// failurePause follows a request that has failed.
	failurePause = time.Second
	// pollPatience is how long one allocation may hold up the others.
	pollPatience = 2 * time.Second
	// reviewPeriod is how often one of the allocations with no shutdown_delay is read again. An update in
	// place can add one, and changes nothing else that is followed here.
	reviewPeriod = 10 * time.Second
)

// poller judges this node's instances by their checks.
type poller struct {
	link
	known    *instances
	problems *problems

	// allocations has those with an instance, by ID.
	allocations map[string]*allocation
	nextReview  time.Time
}

// allocation is what the poller knows of one.
type allocation struct {
	instances []*registration
	// declared was read at readAt, which is zero before the first read. outdated asks for another, not before nextRead.
	declared         []nomad.DeclaredService
	readAt, nextRead time.Time
	outdated         bool
	// results are the last that the client has given, if polled. gone means that it does not have the allocation.
	results      []nomad.CheckResult
	polled, gone bool
	nextPoll     time.Time
	// readErr and pollErr are those of the last requests.
	readErr, pollErr error
}

func (p *poller) run(ctx context.Context) {
	defer p.close()
	pace.Runner{Wake: p.known.pollNow}.Run(ctx, func(bool) pace.Next {
		own := p.known.ownInstances()
		if own.self == "" {
			return pace.Next{}
		}
		if err := p.open(); err != nil {
			p.problems.setFault(ofChecks, err)
			return pace.Next{Due: time.Now().Add(failurePause)}
		}
		p.track(own.all)
		p.review()
		due, err := p.askWhatIsDue(ctx)
		if ctx.Err() != nil {
			return pace.Next{}
		}
		p.known.setOwn(own.self, p.verdicts(own.latest, own.partial))
		p.problems.setFault(ofChecks, err)
		if err != nil {
			p.close()
		}
		// The pause lets the polls of many allocations share a round.
		return pace.Next{Due: due, NotBefore: time.Now().Add(shortestPollPause / 4)}
	})
}

// track sorts the registrations by allocation. One that is new may come from a newer version of the job.
func (p *poller) track(all []*registration) {
	tracked := map[string]*allocation{}
	byAllocation := map[string][]*registration{}
	for _, r := range all {
		a := cmp.Or(tracked[r.AllocID], p.allocations[r.AllocID], &allocation{})
		if !slices.ContainsFunc(a.instances, func(old *registration) bool { return old.key == r.key }) {
			a.outdated = true
			a.nextPoll = time.Time{}
		}
		tracked[r.AllocID] = a
		byAllocation[r.AllocID] = append(byAllocation[r.AllocID], r)
	}
	for id, a := range tracked {
		a.instances = byAllocation[id]
	}
	p.allocations = tracked
}

// review marks one allocation to be read again: of those that lack a shutdown_delay, the one that was read longest ago.
func (p *poller) review() {
	if time.Now().Before(p.nextReview) {
		return
	}
	p.nextReview = time.Now().Add(reviewPeriod)
	var oldest *allocation
	for _, a := range p.allocations {
		lacksDelay := slices.ContainsFunc(a.declared, func(s nomad.DeclaredService) bool { return !s.HasShutdownDelay })
		if lacksDelay && (oldest == nil || a.readAt.Before(oldest.readAt)) {
			oldest = a
		}
	}
	if oldest != nil {
		oldest.outdated = true
	}
}

// askWhatIsDue returns when to ask next, which is zero for never, and a fault that some allocation has. The polls
// come first, since they work while the servers are down.
func (p *poller) askWhatIsDue(ctx context.Context) (due time.Time, fault error) {
	for id, a := range p.allocations {
		if !time.Now().Before(a.nextPoll) {
			a.poll(ctx, p.client, id)
		}
	}
	var outage error
	for id, a := range p.allocations {
		if a.outdated && outage == nil && !time.Now().Before(a.nextRead) {
			a.read(ctx, p.client, id)
			if errors.Is(a.readErr, nomad.ErrUnreachable) {
				outage = a.readErr
			}
		}
	}
	for _, a := range p.allocations {
		if outage != nil {
			a.nextRead = time.Now().Add(longestPollPause / 2)
		}
		if due.IsZero() || a.nextPoll.Before(due) {
			due = a.nextPoll
		}
		if a.outdated && a.nextRead.Before(due) {
			due = a.nextRead
		}
		fault = cmp.Or(fault, a.pollErr, a.readErr)
	}
	return due, fault
}

// poll asks the client for the results. It keeps the last ones if that fails.
func (a *allocation) poll(ctx context.Context, client *nomad.Client, id string) {
	ctx, cancel := context.WithTimeout(ctx, pollPatience)
	defer cancel()
	results, found, err := client.CheckResults(ctx, id)
	a.pollErr = err
	if err != nil {
		a.nextPoll = time.Now().Add(failurePause)
		return
	}
	sameChecks := slices.EqualFunc(results, a.results, func(x, y nomad.CheckResult) bool { return x.ID == y.ID })
	a.outdated = a.outdated || !sameChecks
	a.results = results
	a.polled = true
	a.gone = !found
	a.schedulePoll()
}

// read asks the servers which services and checks the allocation has.
func (a *allocation) read(ctx context.Context, client *nomad.Client, id string) {
	ctx, cancel := context.WithTimeout(ctx, pollPatience)
	defer cancel()
	declared, err := client.DeclaredServices(ctx, id)
	a.readErr = err
	if err != nil {
		a.nextRead = time.Now().Add(failurePause)
		return
	}
	a.declared = declared
	a.readAt = time.Now()
	a.outdated = false
	if a.pollErr == nil {
		a.schedulePoll()
	}
}

func (a *allocation) schedulePoll() {
	pause := longestPollPause
	if !a.gone {
		pause = max(untilNextResult(a.declared, a.results, time.Now()), shortestPollPause)
	}
	a.nextPoll = time.Now().Add(pause)
}

// verdicts judges every instance. Where an answer is missing, the latest verdict stands, even an earlier process's.
func (p *poller) verdicts(latest verdicts, partial bool) verdicts {
	own := verdicts{}
	if partial {
		maps.Copy(own, latest)
	}
	for _, a := range p.allocations {
		for _, r := range a.instances {
			earlier, judged := latest[r.key]
			// An outdated job still serves for the services that it has.
			isDeclared := !a.outdated || declarationOf(r.Registration, a.declared) != nil
			switch {
			case a.gone:
				own[r.key] = notReady("its node no longer has its allocation")
			case a.polled && isDeclared:
				own[r.key] = judge(r.Registration, a.declared, a.results, earlier)
			case judged:
				own[r.key] = earlier
			default:
				own[r.key] = notReady("its node's agent cannot read its checks")
			}
		}
	}
	return own
}
