package spec

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
)

func (d *Evaluator) isRemote(addr netip.Addr) bool {
	_, elsewhere := d.Elsewhere(addr)
	return elsewhere
}

// remoteAt returns whoever has an address of another node.
func (d *Evaluator) remoteAt(span model.Span, addr netip.Addr) Party {
	if job, known := d.remote[addr]; known {
		return d.partyOf(job)
	}
	nodeSubnet := netip.PrefixFrom(addr, span.Own.Bits()).Masked()
	if addr == model.GatewayOf(nodeSubnet) {
		return Party{Endpoint: Endpoint{Kind: OtherHost, Addr: addr}}
	}
	return Party{Endpoint: Endpoint{Kind: Unknown, Addr: addr}, isolated: d.IsolateNamespaces}
}

// isNode reports whether addr is another node's own address, outside the cluster network.
func (d *Evaluator) isNode(addr netip.Addr) bool {
	return slices.ContainsFunc(d.Remote, func(network model.RemoteNetwork) bool { return slices.Contains(network.Nodes, addr) })
}

// across adds to a verdict what holds only between nodes, whatever the rules say.
func (d *Evaluator) across(v Verdict, from, to netip.Addr) Verdict {
	if m := d.members[from]; m != nil {
		span, elsewhere := d.Elsewhere(to)
		switch {
		case elsewhere && !span.Own.Contains(from):
			v[0] = Consent{Direction: Egress, Reason: OtherNetwork}
		case m.Disputed && (elsewhere || d.isNode(to)):
			v[0] = Consent{Direction: Egress, Reason: Disputed}
		}
	}
	if m := d.members[to]; m != nil && m.Disputed && d.isRemote(from) {
		v[1] = Consent{Direction: Ingress, Reason: Disputed}
	}
	return v
}

// JudgeHere is Judge for this node's firewall, which leaves a remote end to its own node.
func (d *Evaluator) JudgeHere(from, to netip.Addr, port Port) Verdict {
	v := d.Judge(from, to, port)
	for i, addr := range [...]netip.Addr{from, to} {
		if d.isRemote(addr) {
			v[i] = Consent{Direction: v[i].Direction, Reason: Elsewhere}
		}
	}
	return v
}
