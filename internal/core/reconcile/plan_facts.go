package reconcile

import (
	"context"
	"net/netip"

	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/resolvconf"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/linux/sysctl"
	"nomad-bridge-cni/internal/linux/textfile"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/plan"
)

// PlanFacts returns what answers the questions of a network's plan by looking at this host.
func (h *Host) PlanFacts(ctx context.Context, network string) plan.Facts {
	return hostFacts{Namespace: rtnl.Host, ctx: ctx, store: h.Store, stored: h.Store.Network(network)}
}

type hostFacts struct {
	rtnl.Namespace
	ctx    context.Context
	store  ledger.Store
	stored *model.Network
}

func (h hostFacts) Stored() *model.Network              { return h.stored }
func (hostFacts) Uplink() (*model.Link, error)          { return hostnet.Uplink() }
func (hostFacts) LinkTo(addr netip.Addr) *model.Link    { return hostnet.LinkTo(addr) }
func (hostFacts) VLANs(index int) ([]model.VLAN, error) { return rtnl.VLANs(index) }
func (hostFacts) IsLocal(addr netip.Addr) bool          { return hostnet.IsLocal(addr) }
func (hostFacts) StrictReversePath(link string) bool    { return sysctl.StrictReversePath(link) }
func (hostFacts) StableMAC(link string) string          { return hostnet.StableMAC(link) }

// HasIPTables runs the command only for a network that has not used it yet.
func (h hostFacts) HasIPTables() bool {
	if h.stored != nil && h.stored.Backend == model.IPTables {
		return iptables.Installed()
	}
	return iptables.TakesExtensions(h.ctx)
}

// DefaultBackend is iptables unless that is known not to work.
func (h hostFacts) DefaultBackend() model.Backend {
	if !iptables.Installed() {
		return model.NFTables
	}
	probe := iptables.Usable
	if h.stored != nil && h.stored.Backend == model.IPTables {
		// Looking again is worth its cost only after a comparison that failed.
		if digest := h.store.Digest(); digest == nil || digest.Stamp != "" {
			return model.IPTables
		}
		probe = iptables.Legible
	}
	if works, err := probe(h.ctx); !works && err == nil {
		return model.NFTables
	}
	return model.IPTables
}

func (hostFacts) SearchDomains() []string {
	text, _ := textfile.Read(resolvconf.Host) // A host without the file searches none.
	return resolvconf.SearchList(string(text))
}
