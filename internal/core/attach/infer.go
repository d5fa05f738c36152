package attach

import (
	"context"
	"slices"

	current "github.com/containernetworking/cni/pkg/types/100"

	"nomad-bridge-cni/internal/host/driver"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/plan"
	"nomad-bridge-cni/pkg/chain"
	"nomad-bridge-cni/pkg/result"
)

// inferRecord makes a record for an attachment that has none, because stock plugins made it or its
// record is lost. It goes by the conflist, the leases and the links, and the record is good enough
// to tear the attachment down. netns may be nil. ours says that we are known to have made it.
func inferRecord(ctx context.Context, store ledger.Store, p *plan.Plan, netns *sandbox.Netns, ours bool) (*model.Attachment, error) {
	rec := p.Intent(model.NoSandbox, nil)
	rec.StockRules = true
	if netns != nil {
		rec.Sandbox = netns.Sandbox
	}
	holders, err := store.Holders(p.Config.Name)
	if err != nil {
		return nil, err
	}
	prev, _ := p.PrevResult() // one that cannot be read is no evidence
	for i := range rec.Interfaces {
		ev := evidence{store: store, plan: p, iface: &rec.Interfaces[i], holders: holders, ours: ours}
		if prev != nil {
			ev.reported = result.Addresses(prev, ev.iface.Name)
		}
		if err := ev.gather(ctx, rec, netns); err != nil {
			return nil, err
		}
	}

	// A stock firewall plugin would remove the rules of whoever has an address of
	// prevResult now, so that is passed on only if all of them are still ours.
	res := resultOf(rec.Interfaces)
	if prev != nil && len(prev.IPs) == len(res.IPs) {
		res = prev
	}
	rec.Result = config.Marshal(res)

	if len(rec.Addrs()) == 0 {
		// There is no sign of an ADD. A delegate that cannot run is likely why, and must not fail the DEL too.
		rec.Steps = slices.DeleteFunc(rec.Steps, func(step chain.Step) bool { return !canRun(p, step, rec.Path) })
	}
	return rec, nil
}

// resultOf returns a CNI result that has the interfaces' names and addresses, and no more.
func resultOf(interfaces []model.Interface) *current.Result {
	res := &current.Result{CNIVersion: current.ImplementedSpecVersion}
	for i, iface := range interfaces {
		res.Interfaces = append(res.Interfaces, &current.Interface{Name: iface.Name, Sandbox: "unknown"})
		for _, addr := range iface.Addrs {
			res.IPs = append(res.IPs, &current.IPConfig{Interface: new(i), Address: *model.IPNet(addr)})
		}
	}
	return res
}

// canRun reports whether an ADD could have run a step of the plan. path is where plugins are found.
func canRun(p *plan.Plan, step chain.Step, path []string) bool {
	if p.Fault != nil {
		return false
	}
	if _, err := chain.Find(step.Type, path); err != nil {
		return false
	}
	onPlannedLink := p.Link(step.IfName) != nil
	return !onPlannedLink || driver.FindDelegates(p) == nil
}
