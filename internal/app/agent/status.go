package agent

import (
	"context"

	"nomad-bridge-cni/internal/app/doctor"
	"nomad-bridge-cni/internal/core/answer"
	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/core/toolcommand"
)

// status answers `nomad-bridge status`.
func (a *agent) status(ctx context.Context, h *reconcile.Host) (toolcommand.Status, error) {
	report, err := a.runDoctor(ctx, h)
	if err != nil {
		return toolcommand.Status{}, err
	}
	s := toolcommand.Status{Faults: command.Messages(a.health.err()), Containers: report.Running}
	for _, f := range report.Findings {
		s.Findings = append(s.Findings, toolcommand.Finding{
			Severity: string(f.Severity), Code: string(f.Code), Network: f.Network, Cause: f.Cause, Fix: f.Fix,
		})
	}
	for _, reporter := range reconcile.Implementing[answer.InputReporter](h.Features) {
		inputs, err := reporter.Inputs(h)
		if err != nil {
			return s, err
		}
		s.Inputs = append(s.Inputs, inputs...)
	}
	return s, nil
}

// runDoctor makes the checks that `doctor` makes without flags.
func (a *agent) runDoctor(ctx context.Context, h *reconcile.Host) (*doctor.Report, error) {
	where := a.locator.current()
	files, err := where.Conflists()
	if err != nil {
		return nil, err
	}
	return doctor.Examine(ctx, h, doctor.Input{Files: files, Locations: where, Features: a.checkers()})
}
