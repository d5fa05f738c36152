package doctor

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/trace"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
)

// ProbePath is one of the ways that are tried for each container.
type ProbePath string

// The paths. The first three start on the host, and the others in the container.
const (
	ByHostAddress      ProbePath = "host-address"
	ByLocalhost        ProbePath = "localhost"
	ByContainerAddress ProbePath = "container-address"
	ToGateway          ProbePath = "gateway"
	ToGatewayFullSize  ProbePath = "gateway-full-size"
)

// The results besides those of package probe.
const (
	// Closed means that the path is not meant to answer.
	Closed trace.Result = "closed"
	// Astray means that nothing was sent, since it would not go to the container.
	Astray trace.Result = "astray"
	// Skipped means that the path is beyond this host, or could not be tried.
	Skipped trace.Result = "skipped"
)

// Probed is one path, and what came back on it.
type Probed struct {
	Network     string     `json:"network"`
	ContainerID string     `json:"containerID"`
	Job         model.Job  `json:"job,omitzero"`
	Path        ProbePath  `json:"path"`
	To          netip.Addr `json:"to,omitzero"`
	// Port is that of a TCP connection, and Size that of a ping.
	Port   uint16       `json:"port,omitempty"`
	Size   int          `json:"size,omitempty"`
	Result trace.Result `json:"result"`
	Note   string       `json:"note,omitempty"`
	// Finding is the code of the finding that explains a failure.
	Finding survey.Code `json:"finding,omitempty"`
}

// Target returns the address, with the port if there is one.
func (p Probed) Target() string {
	switch {
	case !p.To.IsValid():
		return ""
	case p.Port != 0:
		return netip.AddrPortFrom(p.To, p.Port).String()
	}
	return p.To.String()
}

// trial is a path to try. One whose Result is set already is not sent.
type trial struct {
	Probed
	probe     trace.Probe
	container survey.Container
	// port is the mapping that a connection is for.
	port survey.Port
	// excuse is why silence would be no fault, if it would not.
	excuse string
}

// probeContainers tries every path of every container, and reports the failures that no other
// finding explains. It must follow the checks that send nothing.
func probeContainers(ctx context.Context, x *survey.Survey) []Probed {
	var trials []*trial
	for _, c := range x.Containers {
		if x.Port == 0 || len(c.Ports) > 0 {
			more, done := trialsOf(ctx, x, c)
			defer done()
			trials = append(trials, more...)
		}
	}
	sent := slices.DeleteFunc(slices.Clone(trials), func(t *trial) bool { return t.Result != "" })
	probes := make([]trace.Probe, len(sent))
	for i, t := range sent {
		probes[i] = t.probe
	}
	for i, outcome := range trace.Send(ctx, probes) {
		noteOutcome(x, sent[i], outcome)
	}
	known := slices.Clone(x.Findings)
	probed := []Probed{}
	for _, t := range trials {
		failed := t.Result == trace.Silent || t.Result == trace.Refused || t.Result == Astray
		if rec := t.container.Record; failed && rec != nil && !x.Host.Store.Has(ledger.Ready, rec.Key()) {
			t.Result, t.Note = Skipped, "the container has stopped meanwhile"
		} else if failed && (t.Result != trace.Refused || !explainRefusal(x, t)) {
			explainSilence(x, t, known)
		}
		probed = append(probed, t.Probed)
	}
	return probed
}

func noteOutcome(x *survey.Survey, t *trial, outcome trace.Outcome) {
	t.Result, t.Size = outcome.Result, outcome.Size
	switch {
	case outcome.Err != nil:
		skip(x, t, outcome.Err)
	case t.Result == trace.Silent && t.excuse != "":
		t.Result, t.Note = Closed, t.excuse
	case outcome.Reason != nil:
		t.Note = outcome.Reason.Error()
	}
}

// skip notes that a path could not be tried, which is no proof that it works.
func skip(x *survey.Survey, t *trial, err error) {
	t.Result, t.Note, t.Finding = Skipped, cnierr.Message(err), survey.CheckFailed
	x.Report(survey.Finding{Severity: survey.Warning, Code: survey.CheckFailed, Network: t.Network, Cause: "cannot probe some containers",
		Details: []string{fmt.Sprintf("%s: %s", t.container, t.Note)}, Fix: "remove that cause, and run " + x.CommandOnFiles("doctor --probe") + " again"})
}

// explainRefusal reports whether a connection was refused for want of a listener. The
// path is then open, since the reset has come back along it.
func explainRefusal(x *survey.Survey, t *trial) bool {
	listeners, err := t.container.Listeners()
	if err != nil || t.port.ServedBy(listeners) {
		return false
	}
	t.Note = "nothing listens"
	// Nomad maps each port for both protocols and both families, and few tasks serve all.
	if !slices.ContainsFunc(t.container.Ports, func(twin survey.Port) bool { return twin.HostPort == t.port.HostPort && twin.ServedBy(listeners) }) {
		first := slices.IndexFunc(t.container.Ports, func(twin survey.Port) bool { return twin.HostPort == t.port.HostPort })
		f := noListener(t.container, t.container.Ports[first].To, listeners)
		f.Severity, t.Finding = survey.Warning, f.Code
		x.Report(f)
	}
	return true
}

// causes has the kinds of error that can keep each path from answering.
var causes = func() map[ProbePath][]survey.Code {
	link := []survey.Code{survey.ContainerBroken, survey.LinkWrong, survey.RouteWrong, survey.SubnetOverlap, survey.NeighboursFull}
	mapped := slices.Concat(link, []survey.Code{survey.RulesMissing, survey.RulesShadowed, survey.RulesetUnreadable, survey.HostBlocked})
	return map[ProbePath][]survey.Code{
		ByHostAddress: mapped, ByLocalhost: slices.Concat(mapped, []survey.Code{survey.SysctlWrong, survey.MarkConflict}),
		ByContainerAddress: link, ToGateway: link, ToGatewayFullSize: slices.Concat(link, []survey.Code{survey.MTUMismatch}),
	}
}()

// explainSilence names the known finding that accounts for a failed path, or reports
// the path itself.
func explainSilence(x *survey.Survey, t *trial, known []survey.Finding) {
	at := slices.IndexFunc(known, func(f survey.Finding) bool {
		// These two are about single containers.
		others := (f.Code == survey.ContainerBroken || f.Code == survey.MTUMismatch) && !strings.Contains(fmt.Sprint(f.Cause, f.Details), t.container.String())
		return f.Severity == survey.Error && slices.Contains(causes[t.Path], f.Code) && cmp.Or(f.Network, t.Network) == t.Network && !others
	})
	if at >= 0 {
		t.Finding = known[at].Code
		return
	}
	t.Finding = survey.PathSilent
	detail := strings.TrimSuffix(fmt.Sprintf("%s %s of %s: %s, %s", t.Path, t.Target(), t.container, t.Result, t.Note), ", ")
	x.Report(survey.Finding{Severity: survey.Error, Code: survey.PathSilent, Network: t.Network, Details: []string{detail},
		Cause: "real packets get no answer on these paths, and no other check explains it",
		Fix: "run `tcpdump -ni any host " + t.container.Addrs[0].String() + "` during another probe, to see where they end; " +
			"then look at `nft list ruleset` and `tc filter` there, on the host and in the container"})
}
