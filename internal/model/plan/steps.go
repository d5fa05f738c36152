package plan

import (
	"cmp"
	"encoding/json"
	"maps"
	"net/netip"
	"slices"
	"strconv"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/chain"
	"nomad-bridge-cni/pkg/portmap"
)

// Steps returns the calls of the delegates that we do not serve ourselves. prefer
// holds addresses to ask IPAM for.
func (p *Plan) Steps(prefer []netip.Addr) []chain.Step {
	var steps []chain.Step
	for i := range p.Config.Delegates {
		d := &p.Config.Delegates[i]
		if p.serves(d) || d.Deferred {
			continue
		}
		step := chain.Step{Type: d.Type, IfName: cmp.Or(d.IfName, p.Call.IfName), Args: p.Call.Args.For(d.Stock())}
		entry, runtime := p.Entry(d)
		if ips, sent := p.Config.Runtime.Lookup(config.CapIPs); sent && d == p.ipsHeir() {
			config.Set(runtime, config.CapIPs, ips)
		}
		if at := slices.IndexFunc(p.Links, func(l *Link) bool { return l.Delegate == d }); at >= 0 {
			p.adjustLink(p.Links[at], &step, entry, runtime, prefer)
		} else if d == p.portmap {
			p.adjustPortmap(&step, entry, runtime)
		}
		if len(runtime) > 0 {
			config.Set(entry, "runtimeConfig", runtime)
		}
		step.Config = config.Marshal(entry)
		steps = append(steps, step)
	}
	return steps
}

// FirstStep predicts the first call of an ADD, less its configuration, for the
// usual list: one that starts with a stock interface plugin and host-local.
func FirstStep(cfg *config.Network, call config.Call) (step chain.Step, ok bool) {
	for _, d := range cfg.Delegates {
		if d.Type != config.TypeLoopback {
			step = chain.Step{Type: d.Type, IfName: cmp.Or(d.IfName, call.IfName), Args: call.Args.For(true, "IP")}
			return step, d.Link != nil && d.Stock() && d.Link.IPAM.LeaseDir != "" && d.Link.Port == nil
		}
	}
	return step, false
}

// Entry returns a delegate's configuration as a runtime would pass it, and apart
// from it the capabilities that the delegate declares.
func (p *Plan) Entry(d *config.Delegate) (entry, runtime config.Object) {
	entry = maps.Clone(d.Entry)
	entry.Delete("capabilities", "ifName", "cniVersion", "prevResult")
	config.Set(entry, "name", p.Config.Name)
	if !entry.Has("args") && p.Config.Args != nil {
		config.Set(entry, "args", p.Config.Args)
	}
	written, _ := entry.Lookup("runtimeConfig")
	if json.Unmarshal(written, &runtime) != nil || runtime == nil {
		runtime = config.Object{}
	}
	for capability, declared := range d.Capabilities {
		if value, ok := p.Config.Runtime.Lookup(capability); ok && declared {
			config.Set(runtime, capability, value)
		}
	}
	return entry, runtime
}

func (p *Plan) adjustLink(l *Link, step *chain.Step, entry, runtime config.Object, prefer []netip.Addr) {
	if !l.Stock() {
		return
	}
	// Given a prevResult, ipvlan would take an earlier interface's addresses.
	step.Fresh = l.Type == config.TypeIPvlan && l.master != ""
	if l.master != "" {
		config.Set(entry, "master", l.master)
	}
	if l.mtu != 0 {
		config.Set(entry, "mtu", l.mtu)
	}
	if l.bridge != nil {
		config.Set(entry, "hairpinMode", l.Hairpin)
	}
	if l.ownMasquerade {
		config.Set(entry, "ipMasq", false)
	}
	var omit []string
	if l.Name != p.advertised() {
		omit = append(omit, "MAC")
	}
	if l.IPAM.LeaseDir != "" {
		// host-local fails on an address that is another interface's, and on one
		// that it is asked for twice. Give it its own, in one place.
		omit = append(omit, "IP")
		withoutArgsIPs(entry)
		if addrs := p.addrsFor(l, prefer); len(addrs) > 0 {
			config.Set(runtime, "ips", addrs)
		} else if len(p.Request.Addrs) > 0 {
			runtime.Delete("ips")
			entry.Delete("runtimeConfig")
		}
	}
	step.Args = p.Call.Args.For(true, omit...)
}

// ipsHeir returns the entry that gets the ips capability although no delegate declares
// it: the one that makes the advertised interface. It may be nil.
func (p *Plan) ipsHeir() *config.Delegate {
	if p.Config.AnyDelegateDeclares(config.CapIPs) {
		return nil
	}
	for i := range p.Config.Delegates {
		d := &p.Config.Delegates[i]
		if (d.Link != nil || !d.Stock()) && cmp.Or(d.IfName, p.Call.IfName) == p.advertised() && (d.Link != nil || p.Link(p.advertised()) == nil) {
			if _, refuses := d.Capabilities[config.CapIPs]; refuses {
				return nil
			}
			return d
		}
	}
	return nil
}

// addrsFor returns the addresses to ask l's IPAM for: those requested or written in its
// entry, and in other families the first that is preferred.
func (p *Plan) addrsFor(l *Link, prefer []netip.Addr) []netip.Addr {
	addrs := slices.DeleteFunc(slices.Clone(p.Request.Addrs), func(a netip.Addr) bool { return !l.IPAM.Covers(a) })
	for _, addr := range l.IPAM.Fixed {
		addrs = with(addrs, addr)
	}
	for _, addr := range prefer {
		if l.IPAM.CanLease(addr) && !slices.ContainsFunc(addrs, func(a netip.Addr) bool { return a.Is4() == addr.Is4() }) {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// withoutArgsIPs drops args.cni.ips.
func withoutArgsIPs(entry config.Object) {
	raw, _ := entry.Lookup("args")
	args, _ := config.ParseObject(raw)
	raw, _ = args.Lookup("cni")
	if cni, _ := config.ParseObject(raw); cni.Has("ips") {
		cni.Delete("ips")
		config.Set(args, "cni", cni)
		config.Set(entry, "args", args)
	}
}

func (p *Plan) adjustPortmap(step *chain.Step, entry, runtime config.Object) {
	step.IfName = p.portOrder()[0]
	mappings := p.Request.Mappings
	if !p.opaquePorts() {
		if !p.StockWritesPorts() {
			mappings = nil
		}
		// The shared chains are in place and the backend is known. Saying so spares
		// the plugin a good part of its iptables runs, and changes none of its rules.
		entry.Delete("markMasqBit")
		config.Set(entry, "externalSetMarkChain", portmap.SetMarkChain)
		config.Set(entry, "backend", model.IPTables)
		if p.unmarked() {
			config.Set(entry, "snat", false) // which also keeps route_localnet off the LAN's link
		}
	}
	if p.portmap.Portmap.Backend != model.NFTables {
		mappings = WithNumericUDP(mappings)
	}
	if runtime.Delete("portMappings"); len(mappings) > 0 {
		config.Set(runtime, "portMappings", mappings)
	}
}

// WithNumericUDP spells UDP by its number, which makes the same iptables rules. For
// "udp" the stock plugin also deletes every tracked flow to that port number,
// whoever's it is, at one walk of the table for each mapping.
func WithNumericUDP(mappings []portmap.Mapping) []portmap.Mapping {
	mappings = slices.Clone(mappings)
	for i, m := range mappings {
		if m.Protocol == portmap.UDP {
			mappings[i].Protocol = portmap.Protocol(strconv.Itoa(int(m.Protocol.Number())))
		}
	}
	return mappings
}

// serves reports whether we do an entry's work in place of its plugin.
func (p *Plan) serves(d *config.Delegate) bool {
	switch d {
	case p.firewall:
		return !p.stockFirewall
	case p.portmap:
		return (p.backend == model.NFTables || (p.Config.Builtin && d.Unimplemented == "")) && !p.opaquePorts()
	}
	return d.Type == config.TypeLoopback || p.builtin(d)
}

// Program is a plugin that an ADD would run, and the entry that names it.
type Program struct{ Field, Name string }

// Programs returns all of them, IPAM included.
func (p *Plan) Programs() (programs []Program) {
	for i := range p.Config.Delegates {
		d := &p.Config.Delegates[i]
		if !p.serves(d) {
			programs = append(programs, Program{d.Field, d.Type})
		}
		if d.Link != nil && d.Link.IPAM.Type != "" && !p.builtin(d) {
			programs = append(programs, Program{d.Field + ".ipam", d.Link.IPAM.Type})
		}
	}
	return programs
}
