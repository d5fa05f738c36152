package attach

import (
	"context"
	"net"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/facts"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/desired"
	"nomad-bridge-cni/internal/model/plan"
)

// policyOf returns what puts a call's network under the file that it names, if any.
func policyOf(cfg *config.Network) []reconcile.PolicyChoice {
	if cfg.PolicyFile == "" {
		return nil
	}
	return []reconcile.PolicyChoice{{Network: cfg.Name, File: cfg.PolicyFile, FromRuntime: true}}
}

// plannedPolicy is policyOf for an ADD.
func plannedPolicy(p *plan.Plan) []reconcile.PolicyChoice {
	if p.KeepsStored() {
		return nil
	}
	return policyOf(p.Config)
}

func domainOf(h *reconcile.Host, network string) (*model.StoredDomain, error) {
	domains, err := h.Store.Domains()
	return desired.Snapshot{Domains: domains}.DomainOf(network), err
}

// beginPolicy refuses an ADD whose identity cannot be trusted. lift says that the runtime
// has stopped naming a policy file, which counts only once this ADD has succeeded.
func (a *addition) beginPolicy() (lift bool, err error) {
	cfg, call := a.plan.Config, a.plan.Call
	if cfg.PolicyFile == "" {
		d, err := domainOf(a.Host, cfg.Name)
		if d == nil {
			return false, err
		}
		lift = d.Network(cfg.Name).FromRuntime && call.Reattach == nil
	}
	a.underPolicy = true
	if key := call.Args.RepeatedIdentity(); key != "" {
		return false, cnierr.Environment.Errorf("CNI_ARGS: %s is given twice, so the policy cannot tell whose container this is; "+
			"remove it, and any semicolon, from the job's cni args and names", key)
	}
	return lift, a.checkMAC()
}

// checkMAC refuses a job that asks for a neighbour's MAC. The bridge would send it that
// neighbour's packets, where the policy would drop them.
func (a *addition) checkMAC() error {
	var macs []string
	for pair := range strings.SplitSeq(string(a.plan.Call.Args), ";") { // of several, stock plugins take the last
		if text, ok := strings.CutPrefix(pair, "MAC="); ok {
			if mac, err := net.ParseMAC(text); err == nil {
				macs = append(macs, mac.String())
			}
		}
	}
	if macs == nil {
		return nil
	}
	contents, err := a.Contents()
	for _, other := range contents.In(model.Attached) {
		for _, plug := range other.Member().Veths {
			if other.Key() != a.plan.Key() && slices.Contains(macs, plug.MAC) &&
				slices.ContainsFunc(a.plan.Network.Links.Bridges, func(b model.Bridge) bool { return b.Name == plug.Bridge }) {
				return cnierr.Environment.Errorf("CNI_ARGS: MAC %s belongs to %s; choose another, or remove it from the job's cni args", plug.MAC, other)
			}
		}
	}
	return err
}

func liftPolicy(ctx context.Context, h *reconcile.Host, network string) {
	_, err := h.Update(ctx, reconcile.Edit{Policies: []reconcile.PolicyChoice{{Network: network, FromRuntime: true}}})
	h.Tolerate("the network's policy stays in force", err)
}

// identify gives a record the identity that an earlier runtime did not send. One that it
// has is never replaced.
func identify(rec *model.Attachment, call config.Call) (changed bool) {
	if job := call.Args.Job(); job.Identified() && !rec.Job.Identified() {
		rec.Job = job
		return true
	}
	return false
}

// checkPolicy does for a CHECK what a repeated ADD does about policy, except to lift it.
// cfg may be nil.
func checkPolicy(ctx context.Context, h *reconcile.Host, cfg *config.Network, call config.Call, rec *model.Attachment) error {
	if identify(rec, call) {
		if _, err := h.Update(ctx, reconcile.Edit{Put: rec}); err != nil {
			return err
		}
	}
	if cfg == nil || cfg.PolicyFile == "" || cfg.Name != rec.Network.Name {
		return nil
	}
	if d, err := domainOf(h, cfg.Name); err != nil || (d != nil && d.File == cfg.PolicyFile) {
		return err
	}
	if fault := facts.Plan(ctx, h.Store, cfg, call).Fault; fault != nil {
		return fault
	}
	_, err := h.Update(ctx, reconcile.Edit{Policies: policyOf(cfg)})
	return err
}
