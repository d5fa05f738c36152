package doctor

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/core/survey"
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

// The results besides those of a probe that was sent.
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
	// excuse is set if silence on this path is the operator's choice, and says why.
	excuse string
}

// probeContainers tries every path of every container with real packets, and reports the
// failures that no other finding explains. It must follow the checks that send nothing.
func probeContainers(ctx context.Context, x *survey.Survey) []Probed {
	var trials []*trial
	for _, c := range x.Containers {
		if x.Port == 0 || len(c.Ports) > 0 {
			more, done := trialsOf(ctx, x, c)
			defer done()
			trials = append(trials, more...)
		}
	}
	sendTrials(ctx, x, trials)
	known := slices.Clone(x.Findings)
	probed := []Probed{}
	for _, t := range trials {
		if t.Result == trace.Silent || t.Result == trace.Refused || t.Result == Astray {
			explainFailure(x, t, known)
		}
		probed = append(probed, t.Probed)
	}
	return probed
}

// sendTrials sends those that have no result yet, all at once.
func sendTrials(ctx context.Context, x *survey.Survey, trials []*trial) {
	open := slices.DeleteFunc(slices.Clone(trials), func(t *trial) bool { return t.Result != "" })
	probes := make([]trace.Probe, len(open))
	for i, t := range open {
		probes[i] = t.probe
	}
	for i, outcome := range trace.Send(ctx, probes) {
		noteOutcome(x, open[i], outcome)
	}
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
	t.Result = Skipped
	t.Note = cnierr.Message(err)
	t.Finding = survey.CheckFailed
	x.Report(survey.Finding{
		Severity: survey.Warning,
		Code:     survey.CheckFailed,
		Network:  t.Network,
		Cause:    "cannot probe some containers",
		Details:  []string{fmt.Sprintf("%s: %s", t.container, t.Note)},
		Fix:      "remove that cause, and run " + x.CommandOnFiles("doctor --probe") + " again",
	})
}
