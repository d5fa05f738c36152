package member

import (
	"context"
	"reflect"
	"slices"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// Duties brings the duty that runs a member for each cluster network. It reads the
// configuration at each interval and at SIGHUP.
func (Feature) Duties(a duty.Agent) []duty.Duty {
	reloads := duty.Reloads()
	return []duty.Duty{func(ctx context.Context) error {
		ctx, fail := context.WithCancelCause(ctx)
		defer fail(nil)
		s := &supervisor{Agent: a, fail: fail}
		defer s.stopIf(func(runningMember) bool { return true })
		pace.Runner{Wake: reloads, Period: a.Interval}.Run(ctx, func(reloaded bool) pace.Next {
			s.configure(ctx, reloaded)
			return pace.Next{}
		})
		return context.Cause(ctx)
	}}
}

// supervisor starts and stops members as the configuration changes.
type supervisor struct {
	duty.Agent
	members []runningMember
	// faults has the text of what was last wrong with each file.
	faults map[string]string
	// fail ends the duty, and so the agent.
	fail context.CancelCauseFunc
}

type runningMember struct {
	conflist.Configured
	stop func()
}

// configure starts and stops members. One whose file has become faulty goes on as it is.
// With restart, all others start over, and so look at everything again.
func (s *supervisor) configure(ctx context.Context, restart bool) {
	where := s.Locate()
	files, err := where.Conflists()
	if err != nil {
		warn(s.Log, "cannot read the conflists", err)
		return
	}
	networks, faults := cluster.FindNetworks(files, where)
	s.logNewFaults(faults)
	s.stopIf(func(m runningMember) bool {
		at := slices.IndexFunc(networks, func(n conflist.Configured) bool { return n.Name == m.Name })
		if at < 0 {
			return faults[m.File] == nil
		}
		return restart || !reflect.DeepEqual(networks[at], m.Configured)
	})
	for _, n := range networks {
		if !slices.ContainsFunc(s.members, func(m runningMember) bool { return m.Name == n.Name }) {
			s.start(ctx, n)
		}
	}
}

func (s *supervisor) logNewFaults(faults map[string]error) {
	logged := s.faults
	s.faults = map[string]string{}
	for file, fault := range faults {
		s.faults[file] = fault.Error()
		if logged[file] != fault.Error() {
			warn(s.Log, "cannot take a cluster network from a file", fault)
		}
	}
}

func (s *supervisor) start(ctx context.Context, n conflist.Configured) {
	ctx, cancel := context.WithCancel(ctx)
	done := make(chan struct{})
	stored, _ := cluster.FilesIn(s.Store).Membership(n.Name) // the member reports any fault
	setHealth(s.Agent, cluster.Status{Network: n.Name, Joined: stored != nil})
	go func() {
		defer close(done)
		if err := run(ctx, s.Agent, n); err != nil && ctx.Err() == nil {
			s.fail(err)
		}
	}()
	stop := func() {
		cancel()
		<-done
		s.SetHealth(subject(n.Name), nil)
		warn(s.Log, "cannot remove the network's status", cluster.RemoveStatus(n.Name))
	}
	s.members = append(s.members, runningMember{n, stop})
}

func (s *supervisor) stopIf(chosen func(runningMember) bool) {
	var kept []runningMember
	for _, m := range s.members {
		if chosen(m) {
			m.stop()
		} else {
			kept = append(kept, m)
		}
	}
	s.members = kept
}
