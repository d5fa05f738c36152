package follow

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"nomad-bridge-cni/internal/feature/services/catalog"
	"nomad-bridge-cni/internal/nomad"
)

// verdict is what a node says of one of its instances.
type verdict struct {
	State           catalog.State `json:"state"`
	Reason          string        `json:"reason,omitempty"`
	NoShutdownDelay bool          `json:"noShutdownDelay,omitempty"`
}

func notReady(reason string) verdict { return verdict{State: catalog.NotReady, Reason: reason} }

// judge returns the verdict on an instance of an allocation that has these services and results. It has to be the
// job that says whether there are checks, because Nomad registers a service before it sets them up.
func judge(r nomad.Registration, declared []nomad.DeclaredService, results []nomad.CheckResult, earlier verdict) verdict {
	s := declarationOf(r, declared)
	if s == nil {
		return notReady("its allocation no longer has this service")
	}
	v := verdict{State: catalog.Ready, NoShutdownDelay: !s.HasShutdownDelay}
	if len(s.Checks) == 0 {
		v.State = catalog.Unchecked
	}
	for _, check := range s.Checks {
		result := worstResult(r, *s, check, results)
		switch result.Status {
		case nomad.CheckPassed:
		case nomad.CheckPending:
			// A client that restarts forgets its results, and an update in place may bring a new check.
			if !earlier.State.TakesTraffic() {
				v.State = catalog.NotReady
				v.Reason = fmt.Sprintf("check %.50q has not run yet", check.Name)
			}
		default:
			v.State = catalog.NotReady
			v.Reason = fmt.Sprintf("check %.50q fails", result.Check)
			if result.StatusCode != 0 {
				v.Reason += fmt.Sprintf(" with status %d", result.StatusCode)
			}
			return v
		}
	}
	return v
}

// declarationOf returns the block that a registration has come from, or nil.
func declarationOf(r nomad.Registration, declared []nomad.DeclaredService) (found *nomad.DeclaredService) {
	for i, s := range declared {
		if r.ID == s.IDPrefix+s.Name+"-"+s.PortLabel {
			return &declared[i]
		}
		portLabel, isOwn := strings.CutPrefix(r.ID, s.IDPrefix+r.ServiceName+"-")
		if found == nil && isOwn && mayStandFor(s.Name, r.ServiceName) && mayStandFor(s.PortLabel, portLabel) {
			found = &declared[i]
		}
	}
	return found
}

// worstResult returns a check's result, which is pending if there is none. Only names tell whose a result is.
// If several fit, any that has not passed counts.
func worstResult(r nomad.Registration, s nomad.DeclaredService, check nomad.DeclaredCheck, results []nomad.CheckResult) nomad.CheckResult {
	fitting := slices.DeleteFunc(slices.Clone(results), func(result nomad.CheckResult) bool {
		ofOtherTask := s.Task != "" && result.Task != "" && result.Task != s.Task
		return ofOtherTask || !mayStandFor(s.Name, result.Service) || !mayStandFor(check.Name, result.Check)
	})
	// Nomad fills a task's own variables into the name of its registration, but not into that of its results.
	hasOtherName := func(result nomad.CheckResult) bool { return result.Service != r.ServiceName }
	if named := slices.DeleteFunc(slices.Clone(fitting), hasOtherName); len(named) > 0 {
		fitting = named
	}
	if len(fitting) == 0 {
		return nomad.CheckResult{Status: nomad.CheckPending}
	}
	return slices.MaxFunc(fitting, func(a, b nomad.CheckResult) int { return badness(a.Status) - badness(b.Status) })
}

func badness(status nomad.CheckStatus) int {
	switch status {
	case nomad.CheckPassed:
		return 0
	case nomad.CheckPending:
		return 1
	}
	return 2
}

var variable = regexp.MustCompile(`\$\{[^}]*\}`)

// mayStandFor reports whether some values of a template's variables would give a text.
func mayStandFor(template, text string) bool {
	parts := variable.Split(template, -1)
	if len(parts) <= 1 {
		return template == text
	}
	last := len(parts) - 1
	rest, fits := strings.CutPrefix(text, parts[0])
	for _, part := range parts[1:last] {
		if fits {
			_, rest, fits = strings.Cut(rest, part)
		}
	}
	return fits && strings.HasSuffix(rest, parts[last])
}

// untilNextResult returns how long an allocation's results cannot change, which is 0 if one may come at any
// moment. A check runs again one interval after its last run has ended.
func untilNextResult(declared []nomad.DeclaredService, results []nomad.CheckResult, now time.Time) time.Duration {
	wait := longestPollPause
	for _, s := range declared {
		for _, check := range s.Checks {
			hasResult := false
			for _, result := range results {
				if !mayStandFor(s.Name, result.Service) || !mayStandFor(check.Name, result.Check) {
					continue
				}
				hasResult = result.Status != nomad.CheckPending
				if !hasResult {
					break
				}
				next := time.Unix(result.Timestamp, 0).Add(check.Interval)
				wait = min(wait, check.Interval, next.Sub(now))
			}
			if !hasResult {
				return 0
			}
		}
	}
	return max(wait, 0)
}
