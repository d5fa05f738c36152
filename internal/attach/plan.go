package attach

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"nomad-bridge-cni/internal/cnierr"
	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/firewall/iptables"
	"nomad-bridge-cni/internal/lease"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/sandbox"
	"nomad-bridge-cni/pkg/chain"
	"nomad-bridge-cni/pkg/portmap"
)

// plan is a configuration with the host's facts filled in. Making one changes
// nothing.
type plan struct {
	cfg     *config.Network
	call    config.Call
	request config.Request
	backend model.Backend
	links   []*link
	// portmap and firewall are nil if the list has no such entry.
	portmap, firewall *config.Delegate
	// stockFirewall means that the firewall entry goes to its stock plugin.
	stockFirewall bool
	network       ledger.Network
	// only, if set, is the type of the one entry that this call is for.
	only string
	// fault is why an ADD cannot work. DEL and GC go on regardless.
	fault error
}

func (e *Engine) plan(ctx context.Context, cfg *config.Network, call config.Call) *plan {
	p := &plan{cfg: cfg, call: call, portmap: cfg.Find(config.TypePortmap), firewall: cfg.Find(config.TypeFirewall)}
	p.request, p.fault = cfg.Request(call.Args)
	stored := e.Store.Network(cfg.Name)
	p.backend = e.chooseBackend(ctx, cfg, stored)
	if p.backend == model.IPTables && !iptables.Installed() {
		p.failf(`backend: iptables is not installed; install it, or set "backend": "nftables"`)
	}
	for i := range cfg.Delegates {
		if d := &cfg.Delegates[i]; d.Link != nil {
			p.links = append(p.links, p.planLink(d, stored))
		}
	}
	// Our rules are tied to links whose traffic we understand.
	p.stockFirewall = p.firewall != nil && (p.firewall.Firewall.Opaque || len(p.links) == 0 ||
		slices.ContainsFunc(p.links, func(l *link) bool { return !l.Stock() }) ||
		(p.firewall.Firewall.Auto && e.firewalldRuns()))
	p.checkNames()
	p.network = p.describeNetwork()
	return p
}

func (p *plan) fail(err error) {
	if p.fault == nil {
		p.fault = err
	}
}

func (p *plan) failf(format string, args ...any) { p.fail(cnierr.Config.Errorf(format, args...)) }

func (e *Engine) chooseBackend(ctx context.Context, cfg *config.Network, stored *ledger.Network) model.Backend {
	entry := cfg.Find(config.TypePortmap)
	switch {
	case cfg.Backend != "":
		return cfg.Backend
	case entry != nil && entry.Portmap.Backend != "":
		return entry.Portmap.Backend
	case !iptables.Installed():
		return model.NFTables
	case stored != nil && stored.Backend == model.IPTables:
		// Looking again is worth its cost only after a comparison that failed.
		if digest := e.Store.Digest(); digest == nil || digest.Stamp != "" || iptables.Legible(ctx) {
			return model.IPTables
		}
	case iptables.Usable(ctx):
		return model.IPTables
	}
	return model.NFTables
}

// firewalldRuns reports whether firewalld filters forwarding, in a table where
// only it can let a container through.
func (e *Engine) firewalldRuns() bool {
	_, err := os.Stat("/run/firewalld") // spares every other host the request
	return err == nil && e.nft.HasTable("firewalld")
}

func (p *plan) checkNames() {
	for i, l := range p.links {
		// An unknown plugin with an ipam key, or an ipvlan that takes over an
		// earlier plugin's link, need not make an interface of its own.
		for _, earlier := range p.links[:i] {
			if earlier.name == l.name && earlier.Stock() && l.Stock() {
				p.failf(`%s: %s and %s would both create %s; give one of them its own "ifName", such as "net1"`,
					l.Field, earlier.Type, l.Type, l.name)
			}
		}
	}
	allKnown := !slices.ContainsFunc(p.cfg.Delegates, func(d config.Delegate) bool { return !d.Stock() })
	if name := p.cfg.Advertise; name != "" && p.link(name) == nil && allKnown {
		p.failf("advertise: no delegate creates %s; use one of %q", name, p.names())
	}
	for _, addr := range p.request.Addrs {
		if !slices.ContainsFunc(p.links, func(l *link) bool { return l.IPAM.LeaseDir == "" || l.IPAM.Covers(addr) }) && len(p.links) > 0 {
			p.failf("IP: %s is in none of network %s's subnets; ask for an address that is", addr, p.cfg.Name)
		}
	}
}

// program is a plugin that an ADD would run, and the entry that names it.
type program struct{ field, name string }

func (p *plan) programs() (programs []program) {
	for i := range p.cfg.Delegates {
		d := &p.cfg.Delegates[i]
		if !p.serves(d) {
			programs = append(programs, program{d.Field, d.Type})
		}
		if d.Link != nil && d.Link.IPAM.Type != "" {
			programs = append(programs, program{d.Field + ".ipam", d.Link.IPAM.Type})
		}
	}
	return programs
}

// findDelegates checks that every program that an ADD would run is there.
func (p *plan) findDelegates() error {
	var errs []error
	for _, program := range p.programs() {
		if _, err := chain.Find(program.name, p.call.Path); err != nil {
			errs = append(errs, cnierr.Config.Errorf("%s.type: %w", program.field, err))
		}
	}
	return errors.Join(errs...)
}

// serves reports whether we do an entry's work in place of its plugin.
func (p *plan) serves(d *config.Delegate) bool {
	switch d {
	case p.firewall:
		return !p.stockFirewall
	case p.portmap:
		return p.backend == model.NFTables && !p.opaquePorts()
	}
	return d.Type == config.TypeLoopback
}

// opaquePorts reports whether only the stock plugin can honour the portmap entry.
func (p *plan) opaquePorts() bool {
	entry := p.portmap.Portmap
	return entry.Opaque || cmp.Or(entry.Backend, p.backend) != p.backend
}

func (p *plan) snat() portmap.SNAT {
	if p.portmap == nil {
		return portmap.SNATNone
	}
	return p.portmap.Portmap.SNAT
}

func (p *plan) link(name string) *link {
	if i := slices.IndexFunc(p.links, func(l *link) bool { return l.name == name }); i >= 0 {
		return p.links[i]
	}
	return nil
}

// names returns the interfaces that an ADD creates.
func (p *plan) names() []string {
	var names []string
	for _, l := range p.links {
		names = append(names, l.name)
	}
	if len(names) == 0 {
		return []string{p.call.IfName}
	}
	return slices.Compact(names)
}

func (p *plan) advertised() string { return cmp.Or(p.cfg.Advertise, p.names()[0]) }

// portOrder returns the interfaces that mapped ports may lead to, best first.
func (p *plan) portOrder() []string {
	if p.portmap != nil && p.portmap.IfName != "" {
		return []string{p.portmap.IfName}
	}
	names := append([]string{p.advertised()}, p.names()...)
	rank := func(name string) int {
		switch l := p.link(name); {
		case l == nil || l.Gateway || l.hostLink != nil:
			return 0
		case l.Type == config.TypeBridge:
			return 1
		}
		return 2
	}
	slices.SortStableFunc(names, func(a, b string) int { return rank(a) - rank(b) })
	return names
}

// describeNetwork returns what must exist before the delegates run.
func (p *plan) describeNetwork() ledger.Network {
	n := ledger.Network{Version: ledger.Version, Name: p.cfg.Name, Backend: p.backend}
	for _, l := range p.links {
		if l.bridge != nil {
			n.Host.Bridges = append(n.Host.Bridges, *l.bridge)
		}
		if l.hostLink != nil {
			n.Host.HostLinks = append(n.Host.HostLinks, *l.hostLink)
		}
		if len(l.IPAM.Ranges) > 0 {
			n.Pools = append(n.Pools, model.Pool{
				Dir: l.IPAM.LeaseDir, Ranges: l.IPAM.Ranges, Link: cmp.Or(l.GatewayLink(), l.master), Routed: l.Gateway,
			})
		}
		for _, family := range model.Families {
			if l.IPAM.Has(family) {
				p.needFamily(&n, l, family)
			}
		}
	}
	if len(n.Chains) == 0 {
		p.needFamily(&n, nil, model.IPv4)
	}
	sum := sha256.Sum256(config.Marshal(n))
	n.Revision = hex.EncodeToString(sum[:8])
	return n
}

// needFamily adds what the addresses of a family on l, which may be nil, rely on.
func (p *plan) needFamily(n *ledger.Network, l *link, family model.Family) {
	base := model.SharedChains{Backend: p.backend, Family: family, MarkBit: portmap.DefaultMarkBit, AdminChain: config.DefaultAdminChain}
	if p.portmap != nil {
		base.MarkBit = p.portmap.Portmap.MarkBit
	}
	if p.firewall != nil {
		base.AdminChain = p.firewall.Firewall.AdminChain
	} else if p.cfg.Stepwise {
		base.AdminChain = "" // the firewall step, if there is one, will name it
	}
	if !slices.Contains(n.Chains, base) {
		n.Chains = append(n.Chains, base)
	}
	if l != nil && (l.Gateway || (l.hostLink != nil && p.portmap != nil)) {
		n.Host.Forward4 = n.Host.Forward4 || family == model.IPv4
		n.Host.Forward6 = n.Host.Forward6 || family == model.IPv6
	}
}

// record returns the intent of an ADD. prefer holds addresses to ask IPAM for.
func (p *plan) record(sandbox model.Sandbox, prefer []netip.Addr) *ledger.Record {
	rec := &ledger.Record{
		Version: ledger.Version, ContainerID: p.call.ContainerID, IfName: p.call.IfName, Job: p.call.Args.Job(),
		Sandbox: sandbox, Network: p.network, CNIVersion: p.cfg.CNIVersion, Path: p.call.Path, Tag: rand.Text(),
		Steps: p.steps(prefer), Stock: p.stockFirewall,
	}
	for _, name := range p.names() {
		iface := ledger.Interface{LinkID: model.LinkID{Name: name}}
		if l := p.link(name); l != nil {
			iface.IPAM, iface.LeaseDir, iface.Dormant = l.IPAM.Type, l.leaseDir(), l.Dormant
			rec.Stock = rec.Stock || (l.Masquerade && !l.ownMasquerade)
			if l.hostLink != nil {
				iface.HostLink = l.hostLink.Name
			}
		}
		rec.Interfaces = append(rec.Interfaces, iface)
	}
	p.setPorts(rec)
	return rec
}

func (p *plan) setPorts(rec *ledger.Record) {
	rec.Ports = ledger.Ports{}
	if p.portmap == nil || len(p.request.Mappings) == 0 {
		return
	}
	rec.Ports = ledger.Ports{Mappings: p.request.Mappings, SNAT: p.snat(), Backend: p.backend, Opaque: p.opaquePorts()}
	if rec.Ports.Opaque {
		rec.Ports.Backend = cmp.Or(p.portmap.Portmap.Backend, model.IPTables)
	} else if p.unmarked() {
		rec.Ports.SNAT = portmap.SNATNone
	}
}

// unmarked reports whether the network's own rules decide the source address of
// mapped connections, in place of stock portmap's packet mark. Host-side links need
// more than the mark gives. Behind a VLAN's gateway, a marked packet would pass
// br_netfilter and be masqueraded a second time.
func (p *plan) unmarked() bool {
	return len(p.links) > 0 && !slices.ContainsFunc(p.links, func(l *link) bool { return l.hostLink == nil && (!l.Gateway || l.VLAN == 0) })
}

func (p *plan) key() ledger.Key { return ledger.KeyOf(p.call.ContainerID, p.call.IfName) }

func (p *plan) leaseOwner(l *link) lease.Owner {
	return lease.Owner{ContainerID: p.call.ContainerID, IfName: l.name}
}

// openNetns opens the call's namespace.
func openNetns(call config.Call) (*sandbox.Netns, error) {
	netns, err := openIdentified(call.Netns)
	if err != nil {
		return nil, cnierr.Environment.Wrap(fmt.Errorf("CNI_NETNS: %s %w; give the path of the container's", call.Netns, err))
	}
	return netns, nil
}
