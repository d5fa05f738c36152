package attach

import (
	"cmp"
	"encoding/json"
	"maps"
	"net/netip"
	"slices"
	"strconv"

	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/chain"
	"nomad-bridge-cni/pkg/portmap"
)

// stockPortmapLimit is the most mappings handed to the stock plugin, which starts
// six processes for each. Beyond it the reconciler writes the same rules at once.
const stockPortmapLimit = 32

// steps returns the calls of the delegates that we do not serve ourselves.
func (p *plan) steps(prefer []netip.Addr) []chain.Step {
	var steps []chain.Step
	for i := range p.cfg.Delegates {
		d := &p.cfg.Delegates[i]
		if p.serves(d) || (p.only != "" && d.Type != p.only) {
			continue
		}
		step := chain.Step{Type: d.Type, IfName: cmp.Or(d.IfName, p.call.IfName), Args: p.call.Args.For(d.Stock())}
		entry, runtime := p.entry(d)
		if at := slices.IndexFunc(p.links, func(l *link) bool { return l.Delegate == d }); at >= 0 {
			p.adjustLink(p.links[at], &step, entry, runtime, prefer)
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

// firstStep foresees the first call of an ADD, less its configuration, for the
// usual list: one that starts with a stock interface plugin and host-local.
func firstStep(cfg *config.Network, call config.Call) (step chain.Step, ok bool) {
	for _, d := range cfg.Delegates {
		if d.Type != config.TypeLoopback {
			step = chain.Step{Type: d.Type, IfName: cmp.Or(d.IfName, call.IfName), Args: call.Args.For(true, "IP")}
			return step, d.Link != nil && d.Stock() && d.Link.IPAM.LeaseDir != ""
		}
	}
	return step, false
}

// entry returns a delegate's configuration as a runtime would pass it, and apart
// from it the capabilities that the delegate declares.
func (p *plan) entry(d *config.Delegate) (entry, runtime config.Object) {
	entry = maps.Clone(d.Entry)
	entry.Delete("capabilities", "ifName", "cniVersion", "prevResult")
	config.Set(entry, "name", p.cfg.Name)
	if !entry.Has("args") && p.cfg.Args != nil {
		config.Set(entry, "args", p.cfg.Args)
	}
	written, _ := entry.Lookup("runtimeConfig")
	if json.Unmarshal(written, &runtime) != nil || runtime == nil {
		runtime = config.Object{}
	}
	for capability, declared := range d.Capabilities {
		if value, ok := p.cfg.Runtime.Lookup(capability); ok && declared {
			config.Set(runtime, capability, value)
		}
	}
	return entry, runtime
}

func (p *plan) adjustLink(l *link, step *chain.Step, entry, runtime config.Object, prefer []netip.Addr) {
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
	if l.name != p.advertised() {
		omit = append(omit, "MAC")
	}
	if l.IPAM.LeaseDir != "" {
		// host-local fails on an address that is another interface's, and on one
		// that it is asked for twice. Give it its own, in one place.
		omit = append(omit, "IP")
		if !l.Entry.Has("args") {
			withoutArgsIPs(entry)
		}
		if addrs := p.addrsFor(l, prefer); len(addrs) > 0 {
			config.Set(runtime, "ips", addrs)
		} else if len(p.request.Addrs) > 0 {
			runtime.Delete("ips")
			entry.Delete("runtimeConfig")
		}
	} else if ips, ok := p.cfg.Runtime.Lookup("ips"); ok && l.Capabilities == nil && l.name == p.advertised() {
		config.Set(runtime, "ips", ips)
	}
	step.Args = p.call.Args.For(true, omit...)
}

// addrsFor returns the addresses to ask l's IPAM for: those requested, and in
// other families the first that is preferred.
func (p *plan) addrsFor(l *link, prefer []netip.Addr) []netip.Addr {
	addrs := slices.DeleteFunc(slices.Clone(p.request.Addrs), func(a netip.Addr) bool { return !l.IPAM.Covers(a) })
	for _, addr := range prefer {
		if l.IPAM.Leases(addr) && !slices.ContainsFunc(addrs, func(a netip.Addr) bool { return a.Is4() == addr.Is4() }) {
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

func (p *plan) adjustPortmap(step *chain.Step, entry, runtime config.Object) {
	step.IfName = p.portOrder()[0]
	mappings := p.request.Mappings
	if !p.opaquePorts() {
		if len(mappings) > stockPortmapLimit {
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
		mappings = withoutFlush(mappings)
	}
	if runtime.Delete("portMappings"); len(mappings) > 0 {
		config.Set(runtime, "portMappings", mappings)
	}
}

// withoutFlush spells UDP by its number, which makes the same iptables rules. For
// "udp" the stock plugin also deletes every tracked flow to that port number,
// whoever's it is, at one walk of the table for each mapping.
func withoutFlush(mappings []portmap.Mapping) []portmap.Mapping {
	mappings = slices.Clone(mappings)
	for i, m := range mappings {
		if m.Protocol == portmap.UDP {
			mappings[i].Protocol = portmap.Protocol(strconv.Itoa(int(m.Protocol.Number())))
		}
	}
	return mappings
}

// ipamStep returns the call that an interface plugin would make to its IPAM.
func ipamStep(step chain.Step, ipamType string) chain.Step {
	step.Type = ipamType
	return step
}
