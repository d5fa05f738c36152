package plan

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"
	"time"

	current "github.com/containernetworking/cni/pkg/types/100"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/result"
)

// AgentWait is how long an ADD waits for the agent, where its container could not work without that.
const AgentWait = 5 * time.Second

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
	// UsableAddrs are the usable addresses of the link with that index.
	UsableAddrs(index int) ([]netip.Prefix, error)
	// VLANs are those of the bridge port with that index.
	VLANs(index int) ([]model.VLAN, error)
	// IsLocal reports whether the address is one of the host's own.
	IsLocal(netip.Addr) bool
	// StrictReversePath reports whether rp_filter is strict on the link.
	StrictReversePath(link string) bool
	// StableMAC is the MAC that a link of this name has if we created it.
	StableMAC(link string) string
	// SearchDomains are those of the host's resolv.conf.
	SearchDomains() []string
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
	// Links has one for each entry that gives the container an interface.
	Links []*Link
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
	// narrowsAccess means that the network is to admit fewer clients than it does now.
	narrowsAccess bool
}

// New makes the plan for a call.
func New(cfg *config.Network, call config.Call, facts Facts) *Plan {
	p := &Plan{
		Config:   cfg,
		Call:     call,
		Stored:   facts.Stored(),
		facts:    facts,
		backend:  Backend(cfg, facts),
		portmap:  cfg.Find(config.TypePortmap),
		firewall: cfg.Find(config.TypeFirewall),
	}
	p.Request, p.Fault = cfg.Request(call.Args)
	if p.backend == model.IPTables && !facts.HasIPTables() {
		p.fail(config.Faultf("backend", "iptables is not installed, or the kernel lacks its extensions").
			Fixf(`install it (on RHEL, with kernel-modules-extra), or set "backend": "nftables"`))
	}
	for i := range cfg.Delegates {
		if d := &cfg.Delegates[i]; d.Link != nil {
			p.Links = append(p.Links, p.planLink(d))
		}
	}
	p.stockFirewall = p.needsStockFirewall()

	p.checkInterfaceNames()
	p.checkAdvertise()
	p.checkRequestedAddrs()
	p.checkBuiltinVeths()
	p.Network = p.network()
	if p.Stored != nil {
		narrowed := p.Stored.Access.NarrowedTo(p.Network.Access)
		p.narrowsAccess = !narrowed.Equal(p.Stored.Access)
	}
	return p
}

// needsStockFirewall reports whether there is a firewall entry that our rules cannot serve.
func (p *Plan) needsStockFirewall() bool {
	if p.firewall == nil {
		return false
	}
	// Our rules are tied to links whose traffic we understand.
	hasUnknownLink := slices.ContainsFunc(p.Links, func(l *Link) bool { return !l.Stock() })
	return p.firewall.Firewall.Opaque || len(p.Links) == 0 || hasUnknownLink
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

// isOwnBackend reports whether a backend that an entry names is the network's. An empty one is.
func (p *Plan) isOwnBackend(backend model.Backend) bool { return backend == "" || backend == p.backend }

// fail notes why an ADD cannot work, unless the plan has a Fault already. It does nothing for nil.
func (p *Plan) fail(err error) { p.Fault = cmp.Or(p.Fault, err) }

// checkInterfaceNames fails if two stock plugins would create the same interface. Others are let
// through: an unknown plugin with an ipam key need not make an interface of its own, and an ipvlan
// entry may take over such a plugin's link.
func (p *Plan) checkInterfaceNames() {
	for i, l := range p.Links {
		for _, earlier := range p.Links[:i] {
			if earlier.Name == l.Name && earlier.Stock() && l.Stock() {
				p.fail(config.Faultf(l.Field, "%s and %s would both create %s", earlier.Type, l.Type, l.Name).
					Fixf(`give one of them its own "ifName", such as "net1"`))
			}
		}
	}
}

// checkAdvertise fails if the interface to advertise is sure not to be made.
func (p *Plan) checkAdvertise() {
	name := p.Config.Advertise
	if name != "" && p.Link(name) == nil && p.Config.AllStock() {
		p.fail(config.Faultf("advertise", "no delegate creates %s", name).Fixf("use one of %q", p.Names()))
	}
}

// checkRequestedAddrs fails for a fixed address that no link can get. We know that only of host-local.
func (p *Plan) checkRequestedAddrs() {
	if len(p.Links) == 0 {
		return
	}
	for _, addr := range p.Request.Addrs {
		mayGive := func(l *Link) bool { return !l.usesHostLocal() || l.IPAM.Covers(addr) }
		if !slices.ContainsFunc(p.Links, mayGive) {
			p.fail(config.Faultf("IP", "%s is in none of network %s's subnets", addr, p.Config.Name).Fixf("ask for an address that is"))
		}
	}
}

// checkBuiltinVeths fails if the builtin driver is asked for a MAC or an address that is not valid.
func (p *Plan) checkBuiltinVeths() {
	for _, l := range p.Links {
		_, err := p.builtinVeth(l, nil)
		p.fail(err)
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
	for _, l := range p.Links {
		if l.Name == name {
			return l
		}
	}
	return nil
}

// linkOf returns the plan for an entry's interface, or nil if it makes none.
func (p *Plan) linkOf(d *config.Delegate) *Link {
	for _, l := range p.Links {
		if l.Delegate == d {
			return l
		}
	}
	return nil
}

// ifNameOf returns the CNI_IFNAME of an entry.
func (p *Plan) ifNameOf(d *config.Delegate) string { return cmp.Or(d.IfName, p.Call.IfName) }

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

// advertised returns the interface whose address the runtime is to pick, as far as that is known
// before the delegates run.
func (p *Plan) advertised() string { return cmp.Or(p.Config.Advertise, p.Names()[0]) }
