package doctor

import (
	"fmt"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/host/trace"
)

// explainFailure takes the findings of the checks that sent nothing.
func explainFailure(x *survey.Survey, t *trial, known []survey.Finding) {
	rec := t.container.Record
	if rec != nil && !x.Host.Store.Has(ledger.Ready, rec.Key()) {
		t.Result, t.Note = Skipped, "the container has stopped meanwhile"
		return
	}
	if t.Result == trace.Refused {
		listeners, err := t.container.Listeners()
		if err == nil && !t.port.ServedBy(listeners) {
			explainRefusal(x, t, listeners)
			return
		}
	}
	explainSilence(x, t, known)
}

// explainRefusal takes a connection that was refused for want of a listener. The path itself
// is open, since the reset has come back along it.
func explainRefusal(x *survey.Survey, t *trial, listeners []sandbox.Listener) {
	t.Note = "nothing listens"
	// Nomad maps each port for both protocols and both families, and few tasks serve all of them.
	twins := slices.DeleteFunc(slices.Clone(t.container.Ports), func(p survey.Port) bool { return p.HostPort != t.port.HostPort })
	if slices.ContainsFunc(twins, func(p survey.Port) bool { return p.ServedBy(listeners) }) {
		return
	}
	f := noListener(t.container, twins[0].To, listeners)
	f.Severity = survey.Warning
	x.Report(f)
	t.Finding = f.Code
}

// canSilence reports whether an error of some kind can keep a path from answering.
func canSilence(code survey.Code, path ProbePath) bool {
	switch code {
	case survey.ContainerBroken, survey.LinkWrong, survey.RouteWrong, survey.SubnetOverlap, survey.NeighboursFull:
		return true
	case survey.RulesMissing, survey.RulesShadowed, survey.RulesetUnreadable, survey.HostBlocked:
		return path == ByHostAddress || path == ByLocalhost
	case survey.SysctlWrong, survey.MarkConflict:
		return path == ByLocalhost
	case survey.MTUMismatch:
		return path == ToGatewayFullSize
	default:
		return false
	}
}

// accountsFor reports whether a finding can be why a trial has failed.
func accountsFor(f survey.Finding, t *trial) bool {
	if f.Severity != survey.Error || !canSilence(f.Code, t.Path) {
		return false
	}
	if f.Network != "" && f.Network != t.Network {
		return false
	}
	// These two kinds are about single containers, which they name.
	if f.Code == survey.ContainerBroken || f.Code == survey.MTUMismatch {
		return strings.Contains(fmt.Sprint(f.Cause, f.Details), t.container.String())
	}
	return true
}

// explainSilence names the known finding that accounts for a failed path, or reports
// the path itself.
func explainSilence(x *survey.Survey, t *trial, known []survey.Finding) {
	at := slices.IndexFunc(known, func(f survey.Finding) bool { return accountsFor(f, t) })
	if at >= 0 {
		t.Finding = known[at].Code
		return
	}
	t.Finding = survey.PathSilent
	detail := fmt.Sprintf("%s %s of %s: %s", t.Path, t.Target(), t.container, t.Result)
	if t.Note != "" {
		detail += ", " + t.Note
	}
	x.Report(survey.Finding{
		Severity: survey.Error,
		Code:     survey.PathSilent,
		Network:  t.Network,
		Cause:    "real packets get no answer on these paths, and no other check explains it",
		Details:  []string{detail},
		Fix: "run `tcpdump -ni any host " + t.container.Addrs[0].String() + "` during another probe, to see where they end; " +
			"then look at `nft list ruleset` and `tc filter` there, on the host and in the container",
	})
}
