package plan

import (
	"cmp"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/chain"
)

// Unimplemented returns the field, such as "delegates[1].vlan", for which an entry goes
// to its stock plugin although the configuration asks for the builtin driver, or "".
func (p *Plan) Unimplemented(d *config.Delegate) string {
	if !p.Config.Builtin || p.serves(d) {
		return ""
	}
	// If all of the entry's keys are implemented, it must be that it names another backend.
	switch {
	case d == p.portmap:
		return cmp.Or(d.Unimplemented, d.Field+".backend")
	case d.MakesVeth():
		return cmp.Or(d.Unimplemented, d.Field+".ipMasqBackend")
	}
	return ""
}

// builtinMakes reports whether the builtin driver makes an entry's interface. It writes no
// rules in another backend than the network's.
func (p *Plan) builtinMakes(d *config.Delegate) bool {
	if d.Link == nil || d.Link.BuiltinVeth == nil {
		return false
	}
	return !d.Link.Masquerade || p.isOwnBackend(d.Link.MasqBackend)
}

// builtinVeth returns what the builtin driver is to make for a link, or nil. It goes by
// the input that the stock plugin would get.
func (p *Plan) builtinVeth(l *Link, prefer []netip.Addr) (*model.BuiltinVeth, error) {
	if !p.builtinMakes(l.Delegate) || l.Deferred {
		return nil, nil
	}
	in := p.inputOf(l.Delegate)
	p.adjustLink(l, &in, prefer)
	mac, addrs, err := config.PortRequest(in.entry, in.runtime, config.Args(in.step.Args))

	veth := *l.BuiltinVeth
	veth.MTU = l.mtu
	veth.Addrs = addrs
	veth.StepsBefore = p.stepsBefore(l.Delegate)
	if l.bridge != nil {
		veth.MAC = mac // stock ptp sets none
	} else {
		veth.Localnet = p.servesLocalhost() && l.IPAM.Has(model.IPv4)
	}
	return &veth, err
}

// stepsBefore counts the Steps of the entries that come before this one.
func (p *Plan) stepsBefore(entry *config.Delegate) (count int) {
	for i := range p.Config.Delegates {
		d := &p.Config.Delegates[i]
		if d == entry {
			break
		}
		if p.hasStep(d) {
			count++
		}
	}
	return count
}

// WithoutServedSteps returns the calls that an attachment's DEL still needs after a
// switch to the builtin driver. Ports, links and leases are removed by the record,
// whoever made them, so their stock plugins need no longer be installed.
func WithoutServedSteps(rec *model.Attachment) []chain.Step {
	return slices.DeleteFunc(slices.Clone(rec.Steps), func(s chain.Step) bool {
		switch s.Type {
		case config.TypePortmap:
			return !rec.Ports.Opaque
		case config.TypeBridge, config.TypePTP:
			return config.BuiltinServes(s.Config)
		}
		return false
	})
}
