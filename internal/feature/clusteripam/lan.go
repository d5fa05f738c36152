package clusteripam

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"nomad-bridge-cni/internal/feature/clusteripam/pool"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/linux/neighbour"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
)

// lan finds out who has an address. It asks other machines through the master. The master's own
// children do not hear that, so it looks for those in the host's namespaces.
//
// If it cannot ask, it says so in the log and reports nobody: the leases then decide alone.
type lan struct {
	link    linkConfig
	journal Journal
	log     *slog.Logger
	// master returns nil if there is no link to ask through.
	master func() *model.Link
	// containers waits for a look at the host's containers. It is nil until one is started.
	containers func() containers
	// reattaching is set for an allocation that takes its addresses along from its own old namespace.
	reattaching bool
}

// containers is what is known of the addresses of a host's containers.
type containers struct {
	claims []*pool.Claim
	// others shows the namespaces of which the claims say nothing. To enter all would slow an ADD on a full host.
	others liveness.Glance
}

func newLAN(c *Config, log *slog.Logger) *lan {
	l := &lan{link: c.link, journal: c.Journal, log: log}
	l.master = sync.OnceValue(func() *model.Link {
		master, err := c.link.findMaster()
		l.tolerate(err)
		return master
	})
	return l
}

func (l *lan) tolerate(err error) {
	if err != nil {
		l.log.Warn("cannot tell whether somebody on the LAN has the address", "error", err)
	}
}

// inBackground starts f, and returns a function that waits for its result.
func inBackground[T any](f func() T) func() T {
	result := sync.OnceValue(f)
	go result()
	return result
}

// startLooking starts the look at the host's containers that Ask needs, unless there is one.
func (l *lan) startLooking(ctx context.Context) {
	if l.containers != nil || l.master() == nil {
		return
	}
	l.containers = inBackground(func() containers {
		claims, _ := l.journal.AllLive() // The namespace of a claim that cannot be read is among the others.
		known := map[string]bool{}
		for _, claim := range claims {
			// Nomad names a namespace by way of /var/run, which is a link to /run.
			known[strings.TrimPrefix(claim.Netns, "/var")] = true
		}
		return containers{claims: claims, others: liveness.GlanceAtNamed(ctx, known)}
	})
}

// Ask implements pool.LAN.
func (l *lan) Ask(ctx context.Context, addr netip.Addr) pool.Answer {
	elsewhere := l.probe(ctx, addr)
	return sync.OnceValues(func() (string, error) {
		if who := l.userHere(ctx, addr); who != "" {
			return who, nil
		}
		return elsewhere()
	})
}

// userHere describes the host's own link, or the master's child in a container, that has an address.
func (l *lan) userHere(ctx context.Context, addr netip.Addr) (who string) {
	if link := l.hostLinkWith(addr); link != nil {
		return "this host's link " + link.Name
	}
	if l.master() == nil || l.reattaching {
		return ""
	}
	l.startLooking(ctx)
	found := l.containers()
	for _, claim := range found.claims {
		if slices.Contains(claim.Addrs, addr) && l.Look(ctx).Judge(claim) == liveness.Alive {
			return claim.Holder.String()
		}
	}
	for _, user := range found.others.Users(addr) {
		onHostLink := user.Link.Kind != "veth" && user.Link.ParentNS != model.NoNSID
		if onHostLink && user.Link.Parent == l.master().Index {
			l.containers = nil // The user may be on its way out, so the next question looks again.
			return fmt.Sprintf("a container on this host (MAC %s)", user.Link.MAC)
		}
	}
	return ""
}

// hostLinkWith returns the host's own link that has an address, or nil.
func (l *lan) hostLinkWith(addr netip.Addr) *model.Link {
	addrs, err := rtnl.Host.Addrs(0)
	l.tolerate(err)
	i := slices.IndexFunc(addrs, func(a rtnl.Addr) bool { return a.Addr() == addr })
	if i < 0 {
		return nil
	}
	link, err := rtnl.Host.LinkAt(addrs[i].Link)
	l.tolerate(err)
	return link
}

// probe starts to ask other machines.
func (l *lan) probe(ctx context.Context, addr netip.Addr) pool.Answer {
	master := l.master()
	wait, _ := l.link.probeTime() // An ADD has refused a faulty one, and other calls take the default.
	if master == nil || wait == 0 {
		return func() (string, error) { return "", nil }
	}
	ownMAC, _ := net.ParseMAC(master.MAC) // Run refuses a link that has none.
	probe := neighbour.Probe{Link: master.Index, MAC: ownMAC, Addr: addr, Wait: wait}
	answer := inBackground(func() string {
		mac, err := probe.Run(ctx)
		l.tolerate(err)
		return mac
	})
	return func() (string, error) {
		mac := answer()
		switch {
		case ctx.Err() != nil:
			return "", cnierr.Retry.Errorf("no time was left to ask the LAN about %s; raise ipam.timeout", addr)
		case mac == "":
			return "", nil
		}
		return fmt.Sprintf("a neighbour on %s (MAC %s)", master.Name, mac), nil
	}
}

// Look implements pool.LAN.
func (l *lan) Look(ctx context.Context) pool.Host {
	return hostView{lan: l, scan: liveness.ScanNamespaces(ctx, liveness.Everything)}
}

// hostView implements pool.Host.
type hostView struct {
	lan  *lan
	scan *liveness.Scan
}

func (h hostView) Judge(claim *pool.Claim) liveness.Verdict {
	// Under hostAccess, a lease is for a link of the host's own.
	onHost := slices.ContainsFunc(claim.Addrs, func(addr netip.Addr) bool { return h.lan.hostLinkWith(addr) != nil })
	if onHost {
		return liveness.Alive
	}
	return h.scan.Judge(subjectOf(claim))
}
