// Package plan works out what an ADD will do, from its configuration and from facts
// about the host. It changes nothing, and does no I/O of its own.
package plan

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"

	current "github.com/containernetworking/cni/pkg/types/100"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/portmap"
	"nomad-bridge-cni/pkg/result"
)

// ErrNotYet is in the fault of a plan that lacks something which the agent will supply.
var ErrNotYet = errors.New("the network is not ready on this host")

// Facts answers a plan's questions about the host. A link that does not exist is nil.
type Facts interface {
	LinkNamed(name string) (*model.Link, error)
	LinkAt(index int) (*model.Link, error)
	// Uplink is the link of the default route.
	Uplink() (*model.Link, error)
	// LinkTo is the link through which the host reaches an address.
	LinkTo(netip.Addr) *model.Link
	UsableAddrs(index int) ([]netip.Prefix, error)
	VLANs(index int) ([]model.VLAN, error)
	IsLocal(netip.Addr) bool
	StrictReversePath(link string) bool
	// StableMAC is the MAC that a link of this name has if we created it.
	StableMAC(link string) string
	// Stored is the ledger's network of the plan's name, or nil.
	Stored() *model.Network
	// HasIPTables reports whether there is an iptables that can take our rules.
	HasIPTables() bool
	// DefaultBackend serves a configuration that names none.
	DefaultBackend() model.Backend
}

// Plan is a configuration with the host's facts filled in.
type Plan struct {
	Config  *config.Network
	Call    config.Call
	Request config.Request
	// Network is what must exist before the delegates run.
	Network model.Network
	Links   []*Link
	// Stored is the ledger's network as it was when the plan was made, or nil.
	Stored *model.Network
	// Spared are the host's listeners that the call's mappings are to leave alone. Whoever
	// has looked at the host's sockets sets them, before any record is made from the plan.
	Spared []model.Listener
	// Warnings are for the record, besides those that the plan finds itself.
	Warnings []string
	// Fault is why an ADD cannot work. DEL and GC go on regardless.
	Fault error

	facts   Facts
	backend model.Backend
	// portmap and firewall are nil if the list has no such entry.
	portmap, firewall *config.Delegate
	// stockFirewall means that the firewall entry goes to its stock plugin.
	stockFirewall bool
}

// New makes the plan for a call.
func New(cfg *config.Network, call config.Call, facts Facts) *Plan {
	p := &Plan{Config: cfg, Call: call, Stored: facts.Stored(), facts: facts}
	p.Request, p.Fault = cfg.Request(call.Args)
	p.portmap, p.firewall = cfg.Find(config.TypePortmap), cfg.Find(config.TypeFirewall)
	p.backend = Backend(cfg, facts)
	if p.backend == model.IPTables && !facts.HasIPTables() {
		p.fail(config.Faultf("backend", "iptables is not installed, or the kernel lacks its extensions").
			Fixf(`install it (on RHEL, with kernel-modules-extra), or set "backend": "nftables"`))
	}
	for i := range cfg.Delegates {
		if d := &cfg.Delegates[i]; d.Link != nil {
			p.Links = append(p.Links, p.planLink(d))
		}
	}
	// Our rules are tied to links whose traffic we understand.
	p.stockFirewall = p.firewall != nil && (p.firewall.Firewall.Opaque || len(p.Links) == 0 ||
		slices.ContainsFunc(p.Links, func(l *Link) bool { return !l.Stock() }))
	p.checkNames()
	for _, l := range p.Links {
		_, err := p.bridgePort(l, nil)
		p.fail(err)
	}
	p.Network = p.network()
	return p
}

// Backend returns the backend that a configuration gets on this host.
func Backend(cfg *config.Network, facts Facts) model.Backend {
	backend := cfg.Backend
	if entry := cfg.Find(config.TypePortmap); entry != nil {
		backend = cmp.Or(backend, entry.Portmap.Backend)
	}
	if backend == "" {
		return facts.DefaultBackend()
	}
	return backend
}

func (p *Plan) fail(err error) { p.Fault = cmp.Or(p.Fault, err) }

func (p *Plan) checkNames() {
	for i, l := range p.Links {
		// An unknown plugin with an ipam key, or an ipvlan that takes over an
		// earlier plugin's link, need not make an interface of its own.
		for _, earlier := range p.Links[:i] {
			if earlier.Name == l.Name && earlier.Stock() && l.Stock() {
				p.fail(config.Faultf(l.Field, "%s and %s would both create %s", earlier.Type, l.Type, l.Name).
					Fixf(`give one of them its own "ifName", such as "net1"`))
			}
		}
	}
	allKnown := !slices.ContainsFunc(p.Config.Delegates, func(d config.Delegate) bool { return !d.Stock() })
	if name := p.Config.Advertise; name != "" && p.Link(name) == nil && allKnown {
		p.fail(config.Faultf("advertise", "no delegate creates %s", name).Fixf("use one of %q", p.Names()))
	}
	for _, addr := range p.Request.Addrs {
		if !slices.ContainsFunc(p.Links, func(l *Link) bool { return l.IPAM.LeaseDir == "" || l.IPAM.Covers(addr) }) && len(p.Links) > 0 {
			p.fail(config.Faultf("IP", "%s is in none of network %s's subnets", addr, p.Config.Name).Fixf("ask for an address that is"))
		}
	}
}

// Key returns the key of the call's attachment.
func (p *Plan) Key() model.Key { return model.KeyOf(p.Call.ContainerID, p.Call.IfName) }

// PrevResult returns the result of plugins that ran before ours, or nil.
func (p *Plan) PrevResult() (*current.Result, error) {
	if p.Config.PrevResult == nil {
		return nil, nil
	}
	prev, err := result.Decode(p.Config.PrevResult)
	if err != nil {
		return nil, cnierr.Decode.Errorf("prevResult: %w; pass the result of the previous plugin or ADD", err)
	}
	return prev, nil
}

// Link returns the plan for the container's interface of that name, or nil.
func (p *Plan) Link(name string) *Link {
	if i := slices.IndexFunc(p.Links, func(l *Link) bool { return l.Name == name }); i >= 0 {
		return p.Links[i]
	}
	return nil
}

// Names returns the interfaces that an ADD creates.
func (p *Plan) Names() []string {
	var names []string
	for _, l := range p.Links {
		names = append(names, l.Name)
	}
	if len(names) == 0 {
		return []string{p.Call.IfName}
	}
	return slices.Compact(names)
}

func (p *Plan) advertised() string { return cmp.Or(p.Config.Advertise, p.Names()[0]) }

func (p *Plan) snat() portmap.SNAT {
	if p.portmap == nil {
		return portmap.SNATNone
	}
	return p.portmap.Portmap.SNAT
}

// Intent returns the record of an ADD that is about to begin. prefer holds
// addresses to ask IPAM for.
func (p *Plan) Intent(sandbox model.Sandbox, prefer []netip.Addr) *model.Attachment {
	rec := &model.Attachment{
		ContainerID: p.Call.ContainerID, IfName: p.Call.IfName, Job: p.Call.Args.Job(), Sandbox: sandbox,
		Network: p.Network, Phase: model.Adding, CNIVersion: p.Config.CNIVersion, Path: p.Call.Path,
		Tag: model.NewTag(), Steps: p.Steps(prefer), StockRules: p.stockFirewall, Note: p.Config.AttachmentNote,
	}
	for _, name := range p.Names() {
		iface := model.Interface{LinkID: model.LinkID{Name: name}}
		if l := p.Link(name); l != nil {
			iface.IPAM, iface.LeaseDir, iface.Dormant = l.IPAM.Type, l.IPAM.LeaseDir, l.Dormant
			iface.IgnoreRouters = l.Type == config.TypeBridge && l.Gateway && l.SLAAC == 0
			iface.Builtin, _ = p.bridgePort(l, prefer) // any error is the plan's Fault
			rec.StockRules = rec.StockRules || (l.Masquerade && !l.ownMasquerade)
			if l.HostLink != nil {
				iface.HostLink = l.HostLink.Name
			}
		}
		rec.Interfaces = append(rec.Interfaces, iface)
	}
	rec.Ports = p.ports(rec)
	return rec
}
