package plan

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strconv"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/chain"
	"nomad-bridge-cni/pkg/portmap"
)

// input is what a delegate's plugin gets, while it is being put together.
type input struct {
	// step lacks its Config, which is made of the other two.
	step    chain.Step
	entry   config.Object
	runtime config.Object
}

// Steps returns the calls of the delegates that we do not serve ourselves. prefer
// holds addresses to ask IPAM for.
func (p *Plan) Steps(prefer []netip.Addr) (steps []chain.Step) {
	for i := range p.Config.Delegates {
		if d := &p.Config.Delegates[i]; p.hasStep(d) {
			steps = append(steps, p.stepOf(d, prefer))
		}
	}
	return steps
}

// hasStep reports whether this call runs an entry's plugin.
func (p *Plan) hasStep(d *config.Delegate) bool { return !p.serves(d) && !d.Deferred }

func (p *Plan) stepOf(d *config.Delegate, prefer []netip.Addr) chain.Step {
	in := p.inputOf(d)
	in.step.Args = p.Call.Args.For(d.Stock())
	ips, sent := p.Config.Runtime.Lookup(config.CapIPs)
	if sent && d == p.defaultTakerOfIPs() {
		config.Set(in.runtime, config.CapIPs, ips)
	}
	if l := p.linkOf(d); l != nil {
		p.adjustLink(l, &in, prefer)
	} else if d == p.portmap {
		p.adjustPortmap(&in)
	}
	if len(in.runtime) > 0 {
		config.Set(in.entry, "runtimeConfig", in.runtime)
	}
	in.step.Config = config.Marshal(in.entry)
	return in.step
}

func (p *Plan) inputOf(d *config.Delegate) input {
	entry, runtime := p.Entry(d)
	return input{step: chain.Step{Type: d.Type, IfName: p.ifNameOf(d)}, entry: entry, runtime: runtime}
}

// FirstStep predicts the first call of an ADD, without its configuration, before there is a plan. It
// can do so only for the usual list, which starts with a stock interface plugin and host-local.
func FirstStep(cfg *config.Network, call config.Call) (step chain.Step, ok bool) {
	for _, d := range cfg.Delegates {
		if d.Type == config.TypeLoopback {
			continue
		}
		step = chain.Step{Type: d.Type, IfName: cmp.Or(d.IfName, call.IfName), Args: call.Args.For(true, "IP")}
		if d.Link == nil || !d.Stock() {
			return step, false
		}
		mayBeBuiltin := d.Link.BuiltinVeth != nil
		return step, d.Link.IPAM.Type == config.HostLocal && !mayBeBuiltin
	}
	return chain.Step{}, false
}

// Entry returns a delegate's configuration as a runtime would pass it. Its runtimeConfig is returned
// apart: what the entry has there, and the values of the capabilities that it declares.
func (p *Plan) Entry(d *config.Delegate) (entry, runtime config.Object) {
	entry = maps.Clone(d.Entry)
	entry.Delete("capabilities", "ifName", "cniVersion", "prevResult")
	config.Set(entry, "name", p.Config.Name)
	if !entry.Has("args") && p.Config.Args != nil {
		config.Set(entry, "args", p.Config.Args)
	}
	runtime = entry.Nested("runtimeConfig")
	if runtime == nil {
		runtime = config.Object{}
	}
	for capability, declared := range d.Capabilities {
		value, sent := p.Config.Runtime.Lookup(capability)
		if declared && sent {
			config.Set(runtime, capability, value)
		}
	}
	return entry, runtime
}

// adjustLink writes the plan's decisions into the input of a stock interface plugin.
func (p *Plan) adjustLink(l *Link, in *input, prefer []netip.Addr) {
	if !l.Stock() {
		return
	}
	// Given a prevResult, ipvlan would take an earlier interface's addresses.
	in.step.Fresh = l.Type == config.TypeIPvlan && l.master != ""
	if l.master != "" {
		config.Set(in.entry, "master", l.master)
	}
	if l.mtu != 0 {
		config.Set(in.entry, "mtu", l.mtu)
	}
	if l.bridge != nil {
		config.Set(in.entry, "hairpinMode", l.Hairpin)
	}
	if l.ownMasquerade {
		config.Set(in.entry, "ipMasq", false)
	}
	var omit []string
	if l.Name != p.advertised() {
		omit = append(omit, "MAC")
	}
	if l.usesHostLocal() {
		omit = append(omit, "IP")
		p.askForOwnAddrs(l, in, prefer)
	}
	in.step.Args = p.Call.Args.For(true, omit...)
}

// askForOwnAddrs asks host-local for the link's own addresses only, and in one place only. It fails
// on an address that is another interface's, and on one that it is asked for twice.
func (p *Plan) askForOwnAddrs(l *Link, in *input, prefer []netip.Addr) {
	deleteArgsIPs(in.entry)
	addrs := p.addrsFor(l, prefer)
	if len(addrs) > 0 {
		config.Set(in.runtime, config.CapIPs, addrs)
	} else if len(p.Request.Addrs) > 0 {
		in.runtime.Delete(config.CapIPs)
		in.entry.Delete("runtimeConfig")
	}
}

// defaultTakerOfIPs returns the entry that gets the ips capability if no delegate declares it: the
// one that makes the advertised interface, unless it has "ips": false. It may be nil.
func (p *Plan) defaultTakerOfIPs() *config.Delegate {
	if p.Config.AnyDelegateDeclares(config.CapIPs) {
		return nil
	}
	d := p.makerOf(p.advertised())
	if d == nil {
		return nil
	}
	if _, declines := d.Capabilities[config.CapIPs]; declines {
		return nil
	}
	return d
}

// makerOf returns the entry that makes an interface, or nil. If no entry is known to, it is taken to
// be the first unknown plugin that is called with that name.
func (p *Plan) makerOf(ifName string) *config.Delegate {
	if l := p.Link(ifName); l != nil {
		return l.Delegate
	}
	for i := range p.Config.Delegates {
		d := &p.Config.Delegates[i]
		if !d.Stock() && p.ifNameOf(d) == ifName {
			return d
		}
	}
	return nil
}

// addrsFor returns the addresses to ask l's IPAM for: those requested or written in its
// entry, and in other families the first that is preferred.
func (p *Plan) addrsFor(l *Link, prefer []netip.Addr) []netip.Addr {
	var addrs []netip.Addr
	for _, addr := range p.Request.Addrs {
		if l.IPAM.Covers(addr) {
			addrs = append(addrs, addr)
		}
	}
	addrs = model.Union(addrs, l.IPAM.Fixed...)
	for _, addr := range prefer {
		if l.IPAM.CanLease(addr) && !hasFamilyOf(addrs, addr) {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// hasFamilyOf reports whether one of addrs is of the same family as addr.
func hasFamilyOf(addrs []netip.Addr, addr netip.Addr) bool {
	return slices.ContainsFunc(addrs, func(a netip.Addr) bool { return a.Is4() == addr.Is4() })
}

// deleteArgsIPs removes args.cni.ips from an entry.
func deleteArgsIPs(entry config.Object) {
	args := entry.Nested("args")
	cni := args.Nested("cni")
	if !cni.Has("ips") {
		return
	}
	cni.Delete("ips")
	config.Set(args, "cni", cni)
	config.Set(entry, "args", args)
}

// adjustPortmap writes the plan's decisions into the input of the stock portmap plugin.
func (p *Plan) adjustPortmap(in *input) {
	in.step.IfName = p.portInterfaces()[0]
	if !p.opaquePorts() {
		// The shared chains are in place and the backend is known. Saying so spares
		// the plugin a good part of its iptables runs, and changes none of its rules.
		in.entry.Delete("markMasqBit")
		config.Set(in.entry, "externalSetMarkChain", portmap.SetMarkChain)
		config.Set(in.entry, "backend", model.IPTables)
		if p.unmarked() {
			config.Set(in.entry, "snat", false) // which also keeps route_localnet off the LAN's link
		}
	}
	in.runtime.Delete(config.CapPortMappings)
	if mappings := p.stockMappings(); len(mappings) > 0 {
		config.Set(in.runtime, config.CapPortMappings, mappings)
	}
}

// stockMappings returns the mappings to give the stock plugin. It gets none if we write their rules.
func (p *Plan) stockMappings() []portmap.Mapping {
	if !p.opaquePorts() && !p.StockWritesPorts() {
		return nil
	}
	if p.portmap.Portmap.Backend == model.NFTables {
		return p.Request.Mappings
	}
	return WithNumericUDP(p.Request.Mappings)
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
		builtin := p.Config.Builtin && d.Unimplemented == ""
		return (builtin || p.backend == model.NFTables) && !p.opaquePorts()
	}
	return d.Type == config.TypeLoopback || p.builtinMakes(d)
}

// Program is a plugin that an ADD would run, and the entry that names it.
type Program struct{ Field, Name string }

// Programs returns the plugins that an ADD would run, IPAM plugins included.
func (p *Plan) Programs() (programs []Program) {
	for i := range p.Config.Delegates {
		d := &p.Config.Delegates[i]
		if !p.serves(d) {
			programs = append(programs, Program{d.Field, d.Type})
		}
		hasIPAM := d.Link != nil && d.Link.IPAM.Type != ""
		if hasIPAM && !p.builtinMakes(d) {
			programs = append(programs, Program{d.Field + ".ipam", d.Link.IPAM.Type})
		}
	}
	return programs
}
