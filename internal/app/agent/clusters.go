package agent

import (
	"context"
	"os"
	"os/signal"
	"reflect"
	"slices"
	"syscall"
	"time"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/cluster/member"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// clusters runs a member for each cluster network that is configured.
type clusters struct {
	*agent
	members []runningMember
	// faults has the text of what was last wrong with each file.
	faults map[string]string
	failed chan error
}

type runningMember struct {
	cluster.ConfiguredNetwork
	stop func()
}

// clusterKeeper returns the duty. It reads the configuration at each interval, and from now on at SIGHUP.
func (a *agent) clusterKeeper() duty.Duty {
	asked := make(chan os.Signal, 1)
	signal.Notify(asked, syscall.SIGHUP)
	return func(ctx context.Context) error {
		c := &clusters{agent: a, failed: make(chan error, 1)}
		defer c.stopAll(func(runningMember) bool { return true })
		for afresh := false; ; {
			c.configure(ctx, afresh)
			select {
			case <-ctx.Done():
				return nil
			case err := <-c.failed:
				return err
			case <-asked:
				afresh = true
			case <-time.After(a.Interval):
				afresh = false
			}
		}
	}
}

// configure starts and stops members. One whose file has become faulty goes on as it is.
// With afresh, all others start over, and so look at everything again.
func (c *clusters) configure(ctx context.Context, afresh bool) {
	c.relocate()
	where := c.locator.current()
	files, err := conflist.Load(where.ConflistDirs)
	if c.warn("cannot read the conflists", err); err != nil {
		return
	}
	networks, faults := cluster.FindNetworks(files, where)
	known := c.faults
	c.faults = map[string]string{}
	for file, fault := range faults {
		if c.faults[file] = fault.Error(); known[file] != fault.Error() {
			c.warn("cannot take a cluster network from a file", fault)
		}
	}
	c.stopAll(func(m runningMember) bool {
		at := slices.IndexFunc(networks, func(n cluster.ConfiguredNetwork) bool { return n.Name == m.Name })
		if at < 0 {
			return faults[m.File] == nil
		}
		return afresh || !reflect.DeepEqual(networks[at], m.ConfiguredNetwork)
	})
	for _, n := range networks {
		if !slices.ContainsFunc(c.members, func(m runningMember) bool { return m.Name == n.Name }) {
			c.start(ctx, n)
		}
	}
}

func (c *clusters) start(ctx context.Context, n cluster.ConfiguredNetwork) {
	ctx, cancel := context.WithCancel(ctx)
	done := make(chan struct{})
	go func() {
		defer close(done)
		err := member.Run(ctx, member.Agent{
			Store: c.index.Store, Log: c.log, Activity: c.activity, Changed: func() { c.stirs.Add(1) },
			Work: func(ctx context.Context, what string, f func(context.Context, *reconcile.Host)) {
				c.work(ctx, what, repairTime, f)
			},
		}, n)
		if err != nil && ctx.Err() == nil {
			select {
			case c.failed <- err:
			default: // the first one ends the agent
			}
		}
	}()
	c.members = append(c.members, runningMember{n, func() {
		cancel()
		<-done
		c.warn("cannot remove the network's status", cluster.RemoveStatus(n.Name))
	}})
}

func (c *clusters) stopAll(chosen func(runningMember) bool) {
	c.members = slices.DeleteFunc(c.members, func(m runningMember) bool {
		stops := chosen(m)
		if stops {
			m.stop()
		}
		return stops
	})
}
