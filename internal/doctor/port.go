package doctor

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/liveness"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/sandbox"
	"nomad-bridge-cni/pkg/portmap"
)

// Listening says whether a socket waits at the end of a Path.
type Listening string

// The answers. SCTP is always unknown.
const (
	Listens       Listening = "yes"
	Silent        Listening = "no"
	ListenUnknown Listening = "unknown"
)

// Path is where a host port leads, for one protocol and address.
type Path struct {
	Protocol portmap.Protocol `json:"protocol"`
	Host     netip.AddrPort   `json:"host"`
	// To is the same as Host, and the rest is empty, for a process of the host's.
	To          netip.AddrPort `json:"to"`
	Network     string         `json:"network"`
	ContainerID string         `json:"containerID"`
	Job         model.Job      `json:"job,omitzero"`
	// AllowFrom is empty if the network admits any client.
	AllowFrom []netip.Prefix `json:"allowFrom,omitempty"`
	// Policy says how a policy limits the clients, if one does.
	Policy    string    `json:"policy,omitempty"`
	Listening Listening `json:"listening"`
}

// followPort notes where Port leads, and drops the findings about other networks.
func (x *exam) followPort() {
	for _, c := range x.containers {
		if len(c.ports) > 0 {
			x.followInto(c)
		}
	}
	if len(x.Paths) > 0 {
		x.Findings = slices.DeleteFunc(x.Findings, func(f Finding) bool {
			return f.Network != "" && !slices.ContainsFunc(x.Paths, func(p Path) bool { return p.Network == f.Network })
		})
		return
	}
	listeners, err := sandbox.Listeners()
	x.failed("list the host's sockets", err)
	for _, l := range listeners {
		if path := (Path{Protocol: l.Protocol, Host: l.AddrPort, To: l.AddrPort, Listening: Listens}); l.Port() == x.Port {
			x.Paths = append(x.Paths, path)
		}
	}
	if len(x.Paths) == 0 {
		x.report(x.unmapped())
	}
}

func (x *exam) unmapped() Finding {
	f := Finding{Severity: Error, Code: PortUnmapped,
		Cause: fmt.Sprintf("no running container has host port %d, and no process on the host listens there", x.Port),
		Fix:   "compare the job's ports with `" + command("list") + "`"}
	has := func(m portmap.Mapping) bool { return m.HostPort == x.Port }
	for _, rec := range x.seen.In(model.Dead) {
		if slices.ContainsFunc(rec.Ports.Mappings, has) {
			f.Details, f.Fix = append(f.Details, rec.String()+" had it, and is dead"), "start the job again"
		}
	}
	for _, stock := range x.seen.Stock {
		if slices.ContainsFunc(stock.Mappings, has) && x.isLeftover(stock.Owner) {
			f.Details, f.Fix = append(f.Details, runningContainer{Owner: stock.Owner}.String()+" had it, and is dead"), "start the job again"
		}
	}
	for _, rec := range x.seen.In(model.Attached) {
		for _, m := range rec.Ports.Mappings {
			if detail := fmt.Sprintf("it is the inside port of %s, whose host port is %d", rec, m.HostPort); m.ContainerPort == x.Port && !slices.Contains(f.Details, detail) {
				f.Details = append(f.Details, detail)
			}
		}
	}
	return f
}

func (x *exam) followInto(c runningContainer) {
	listeners, err := c.listeners()
	if err != nil {
		x.report(Finding{Severity: Warning, Code: CheckFailed, Network: c.Network, Cause: fmt.Sprintf("cannot look inside %s: %v", c, err),
			Fix: "find its namespace with `lsns -t net`, and run `ss -lntu` there"})
	}
	answered := false
	for _, port := range c.ports {
		path := Path{Protocol: port.Protocol, Host: netip.AddrPortFrom(port.HostIP, port.HostPort), To: port.to,
			Network: c.Network, ContainerID: c.ContainerID, Policy: x.policyAt(port), Listening: Silent}
		if c.record != nil {
			path.Job = c.record.Job
		}
		for _, subnet := range x.seen.Rules.Subnets {
			if subnet.Prefix.Contains(port.to.Addr()) {
				path.AllowFrom = subnet.AllowFrom
			}
		}
		if err != nil || port.Protocol == portmap.SCTP {
			path.Listening = ListenUnknown
		} else if port.servedBy(listeners) {
			path.Listening = Listens
		}
		// Nomad maps every port as both TCP and UDP, and few tasks serve both.
		answered = answered || path.Listening != Silent
		x.Paths = append(x.Paths, path)
	}
	if !answered {
		x.report(silence(c, c.ports[0].to, listeners))
	}
}

func (p port) servedBy(listeners []sandbox.Listener) bool {
	return slices.ContainsFunc(listeners, func(l sandbox.Listener) bool {
		return l.Protocol == p.Protocol && l.Port() == p.ContainerPort && l.Accepts(p.to.Addr())
	})
}

// spare reports whether p is the unused half of a pair of TCP and UDP mappings,
// which a firewall does well to keep closed.
func (c runningContainer) spare(p port) bool {
	listeners, _ := c.listeners() // in doubt, both are in use
	return p.Protocol != portmap.SCTP && !p.servedBy(listeners) && slices.ContainsFunc(c.ports, func(twin port) bool {
		return twin.HostPort == p.HostPort && twin.to == p.to && twin.servedBy(listeners)
	})
}

func silence(c runningContainer, to netip.AddrPort, listeners []sandbox.Listener) Finding {
	f := Finding{Severity: Error, Code: NoListener, Network: c.Network, Cause: fmt.Sprintf("nothing listens on %s in %s", to, c),
		Fix: fmt.Sprintf("make the task listen on port %d, or set the port's `to` to where it does", to.Port())}
	var others []string
	for _, l := range listeners {
		others = append(others, fmt.Sprintf("%s/%s", l.AddrPort, l.Protocol))
		if l.Port() == to.Port() && l.Addr().IsLoopback() {
			f.Fix = fmt.Sprintf("make the task listen on 0.0.0.0:%d instead of %s", to.Port(), l.AddrPort)
		}
	}
	if slices.Sort(others); len(others) > 0 {
		f.Details = []string{"it listens on " + strings.Join(slices.Compact(others), ", ")}
	}
	return f
}

func (x *exam) listenersOf(ctx context.Context, c runningContainer) ([]sandbox.Listener, error) {
	if c.record != nil {
		return listenersIn(ctx, c.record.Sandbox)
	}
	users := x.scan().Users(c.ports[0].to.Addr())
	if len(users) != 1 {
		return nil, cmp.Or(x.scan().Err(), fmt.Errorf("%d namespaces have its address", len(users)))
	}
	return listenersIn(ctx, users[0].Sandbox)
}

func listenersIn(ctx context.Context, s model.Sandbox) ([]sandbox.Listener, error) {
	netns, err := liveness.Open(ctx, s)
	if err != nil {
		return nil, err
	}
	defer netns.Close()
	return netns.Listeners()
}
