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
	switch {
	case !p.Config.Builtin || (d.Type != config.TypeBridge && d != p.portmap) || p.serves(d):
		return ""
	case d == p.portmap:
		return cmp.Or(d.Unimplemented, d.Field+".backend")
	}
	return cmp.Or(d.Unimplemented, d.Field+".ipMasqBackend")
}

// builtin reports whether the builtin driver makes an entry's interface. It writes no
// rules in another backend than the network's.
func (p *Plan) builtin(d *config.Delegate) bool {
	l := d.Link
	return l != nil && l.Port != nil && (!l.Masquerade || cmp.Or(l.MasqBackend, p.backend) == p.backend)
}

// bridgePort returns what the builtin driver is to make for a link, or nil. It goes by
// the input that the stock plugin would get.
func (p *Plan) bridgePort(l *Link, prefer []netip.Addr) (*model.BridgePort, error) {
	if !p.builtin(l.Delegate) || l.Deferred {
		return nil, nil
	}
	port, step := *l.Port, chain.Step{}
	entry, runtime := p.Entry(l.Delegate)
	p.adjustLink(l, &step, entry, runtime, prefer)
	var err error
	port.MTU = l.mtu
	port.MAC, port.Addrs, err = config.PortRequest(entry, runtime, config.Args(step.Args))
	for i := 0; &p.Config.Delegates[i] != l.Delegate; i++ {
		if d := &p.Config.Delegates[i]; !p.serves(d) && !d.Deferred {
			port.StepsBefore++
		}
	}
	return &port, err
}

// WithoutServedSteps returns the calls that an attachment's DEL still needs after a
// switch to the builtin driver. Ports, links and leases are removed by the record,
// whoever made them, so their stock plugins need no longer be installed.
func WithoutServedSteps(rec *model.Attachment) []chain.Step {
	return slices.DeleteFunc(slices.Clone(rec.Steps), func(s chain.Step) bool {
		switch s.Type {
		case config.TypePortmap:
			return !rec.Ports.Opaque
		case config.TypeBridge:
			return config.BuiltinServes(s.Config)
		}
		return false
	})
}
