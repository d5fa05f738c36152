package survey

import (
	"context"
	"net/netip"
	"slices"
	"sync"

	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/host/trace"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// Input is what to examine, besides the host.
type Input struct {
	conflist.Locations
	// Files are the conflists in ConflistDirs.
	Files []*conflist.File
	// Port, if not 0, is the host port to follow.
	Port uint16
	// Probe asks for real packets to be sent.
	Probe bool
	// Features are those that bring checks of their own.
	Features []Checker
}

// Survey is the host as one examination sees it, with what the checks have reported so far.
type Survey struct {
	Input
	Host *reconcile.Host
	// Seen is the ledger, and how the host differs from it.
	Seen *heal.Inspection
	// Networks are those of the conflists in force, stock ones included.
	Networks []Network
	// BuiltIn is set if stock containers run on Nomad's own bridge.
	BuiltIn *model.Network
	// Leftovers are what gc would remove.
	Leftovers  []heal.Leftover
	Containers []Container
	// Firewalls is set by ReadFirewalls.
	Firewalls map[model.Family]trace.Firewall

	// Findings grows by Report. Features append to Tables and Notes.
	Findings []Finding
	Tables   []Table
	Notes    []Note

	features []Checks
	// These cache the answers of Arrival, Descriptions, WiringOf and LinkTo.
	arrivals  map[netip.Addr]string
	described []model.Network
	wirings   map[address]Wiring
	routes    map[netip.Prefix]*model.Link
	// scan looks into every network namespace. It does so at most once, and only if a check needs it.
	scan func() *liveness.Scan
}

// Take looks at the host. It fails only if the records cannot be read.
func Take(ctx context.Context, h *reconcile.Host, in Input) (*Survey, error) {
	x := &Survey{Input: in, Findings: []Finding{}, Host: h, wirings: map[address]Wiring{}}
	x.scan = sync.OnceValue(func() *liveness.Scan { return liveness.ScanNamespaces(ctx, liveness.Everything) })
	leased := x.findMasqueraded()
	var err error
	if x.Seen, err = heal.Inspect(ctx, h); err != nil {
		return nil, err
	}
	x.Failed("compare the host with the records", x.Seen.Err)
	x.Leftovers, err = heal.CollectHost(ctx, h, conflist.Leased(in.Files), true)
	x.Failed("look for leftovers", err)
	x.findContainers(ctx, leased)
	x.findNetworks(ctx)
	for _, feature := range in.Features {
		x.features = append(x.features, feature.Checks(x))
	}
	return x, nil
}

// Drifted reports whether the reconciler has found a kind of difference.
func (x *Survey) Drifted(problem model.DriftKind) bool {
	return slices.ContainsFunc(x.Seen.Drift, func(d model.Drift) bool { return d.Kind == problem })
}
