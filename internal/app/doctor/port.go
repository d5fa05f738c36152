package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// Listening says whether a socket waits at the end of a Path.
type Listening string

// The answers. SCTP is always unknown.
const (
	Listens       Listening = "yes"
	NotListening  Listening = "no"
	ListenUnknown Listening = "unknown"
)

// PortPath is where a host port leads, for one protocol and address.
type PortPath struct {
	Protocol portmap.Protocol `json:"protocol"`
	Host     netip.AddrPort   `json:"host"`
	// If a process on the host has the port, To is the same as Host, and no container is named.
	To          netip.AddrPort `json:"to"`
	Network     string         `json:"network"`
	ContainerID string         `json:"containerID"`
	Job         model.Job      `json:"job,omitzero"`
	// AllowFrom is empty if the network admits any client.
	AllowFrom []netip.Prefix `json:"allowFrom,omitempty"`
	// Limit says how a feature limits the clients further, if one does.
	Limit     string    `json:"policy,omitempty"`
	Listening Listening `json:"listening"`
}

// followPort returns where the host port x.Port leads, and drops the findings about other networks.
func followPort(x *survey.Survey) (paths []PortPath) {
	for _, c := range x.Containers {
		if len(c.Ports) > 0 {
			paths = append(paths, followInto(x, c)...)
		}
	}
	if len(paths) > 0 {
		x.Findings = slices.DeleteFunc(x.Findings, func(f survey.Finding) bool {
			return f.Network != "" && !slices.ContainsFunc(paths, func(p PortPath) bool { return p.Network == f.Network })
		})
		return paths
	}
	listeners, err := sandbox.Listeners()
	x.Failed("list the host's sockets", err)
	for _, l := range listeners {
		if l.Port() == x.Port {
			paths = append(paths, PortPath{Protocol: l.Protocol, Host: l.AddrPort, To: l.AddrPort, Listening: Listens})
		}
	}
	if len(paths) == 0 {
		x.Report(unmapped(x))
	}
	return paths
}

// unmapped words the finding that nobody has the port, with hints at what the operator may have meant.
func unmapped(x *survey.Survey) survey.Finding {
	f := survey.Finding{
		Severity: survey.Error,
		Code:     survey.PortUnmapped,
		Cause:    fmt.Sprintf("no running container has host port %d, and no process on the host listens there", x.Port),
		Fix:      "compare the job's ports with `" + survey.Command("list") + "`",
	}
	for _, dead := range deadOwnersOfPort(x) {
		f.Details = append(f.Details, dead.String()+" had it, and is dead")
		f.Fix = "start the job again"
	}
	for _, rec := range x.Seen.In(model.Attached) {
		for _, m := range rec.Ports.Mappings {
			detail := fmt.Sprintf("it is the inside port of %s, whose host port is %d", rec, m.HostPort)
			if m.ContainerPort == x.Port && !slices.Contains(f.Details, detail) {
				f.Details = append(f.Details, detail)
			}
		}
	}
	return f
}

func deadOwnersOfPort(x *survey.Survey) (dead []survey.Container) {
	isPort := func(m portmap.Mapping) bool { return m.HostPort == x.Port }
	for _, rec := range x.Seen.In(model.Dead) {
		if slices.ContainsFunc(rec.Ports.Mappings, isPort) {
			dead = append(dead, survey.Container{Owner: rec.Owner(), Record: rec})
		}
	}
	for _, stock := range x.Seen.Stock {
		if slices.ContainsFunc(stock.Mappings, isPort) && x.IsLeftover(stock.Owner) {
			dead = append(dead, survey.Container{Owner: stock.Owner})
		}
	}
	return dead
}

// followInto returns the paths to a container's ports, and reports it if nothing listens on any.
func followInto(x *survey.Survey, c survey.Container) (paths []PortPath) {
	listeners, err := c.Listeners()
	if err != nil {
		x.Report(survey.Finding{
			Severity: survey.Warning,
			Code:     survey.CheckFailed,
			Network:  c.Network,
			Cause:    fmt.Sprintf("cannot look inside %s: %v", c, err),
			Fix:      "find its namespace with `lsns -t net`, and run `ss -lntu` there",
		})
	}
	answered := false
	for _, port := range c.Ports {
		path := PortPath{
			Protocol:    port.Protocol,
			Host:        netip.AddrPortFrom(port.HostIP, port.HostPort),
			To:          port.To,
			Network:     c.Network,
			ContainerID: c.ContainerID,
			Limit:       x.FeatureAdmits(port),
			Listening:   NotListening,
		}
		if c.Record != nil {
			path.Job = c.Record.Job
		}
		for _, subnet := range x.Seen.Rules.Subnets {
			if subnet.Prefix.Contains(port.To.Addr()) {
				path.AllowFrom = subnet.AllowFrom
			}
		}
		if err != nil || port.Protocol == portmap.SCTP {
			path.Listening = ListenUnknown
		} else if port.ServedBy(listeners) {
			path.Listening = Listens
		}
		// Nomad maps every port as both TCP and UDP, and few tasks serve both.
		answered = answered || path.Listening != NotListening
		paths = append(paths, path)
	}
	if !answered {
		x.Report(noListener(c, c.Ports[0].To, listeners))
	}
	return paths
}

// noListener words the finding that none of a container's listeners is at to.
func noListener(c survey.Container, to netip.AddrPort, listeners []sandbox.Listener) survey.Finding {
	f := survey.Finding{
		Severity: survey.Error,
		Code:     survey.NoListener,
		Network:  c.Network,
		Cause:    fmt.Sprintf("nothing listens on %s in %s", to, c),
		Fix:      fmt.Sprintf("make the task listen on port %d, or set the port's `to` to where it does", to.Port()),
	}
	var others []string
	for _, l := range listeners {
		others = append(others, fmt.Sprintf("%s/%s", l.AddrPort, l.Protocol))
		if l.Port() == to.Port() && l.Addr().IsLoopback() {
			f.Fix = fmt.Sprintf("make the task listen on 0.0.0.0:%d instead of %s", to.Port(), l.AddrPort)
		}
	}
	slices.Sort(others)
	if len(others) > 0 {
		f.Details = []string{"it listens on " + strings.Join(slices.Compact(others), ", ")}
	}
	return f
}
