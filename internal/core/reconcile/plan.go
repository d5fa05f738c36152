package reconcile

import (
	"cmp"
	"context"

	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/plan"
)

// Plan returns the plan for a call on this host. The features complete the configuration first,
// and check the plan afterwards. It takes no lock.
func (h *Host) Plan(ctx context.Context, cfg *config.Network, call config.Call) *plan.Plan {
	if call.IfName == "" {
		call.IfName = "eth0" // a plan needs one, even where nothing is attached
	}
	cfg = h.untilEmpty(cfg)
	var fault error
	for _, localizer := range Implementing[Localizer](h.Features) {
		var err error
		cfg, err = localizer.Localize(h.Store, cfg)
		fault = cmp.Or(fault, err)
	}
	p := plan.New(cfg, call, h.PlanFacts(ctx, cfg.Name))
	p.Fault = cmp.Or(fault, p.Fault)
	for _, checker := range Implementing[PlanChecker](h.Features) {
		p.Fault = cmp.Or(p.Fault, checker.CheckPlan(p))
	}
	if p.Fault == nil {
		p.Fault = checkSubnets(p)
	}
	return p
}
