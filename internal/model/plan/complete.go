package plan

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/portmap"
	"nomad-bridge-cni/pkg/result"
)

// Container answers a plan's questions about the container's namespace.
type Container interface {
	// Link returns nil if there is none of that name.
	Link(name string) (*model.Link, error)
	Routes() (model.RouteTable, error)
}

// Complete fills in rec from the delegates' result and from what they built.
func (p *Plan) Complete(rec *model.Attachment, container Container, res *current.Result) error {
	res = withDNS(res, p.Config.DNS)
	rec.Result, rec.LinksBefore = config.Marshal(res), nil
	for _, i := range res.Interfaces {
		if rec.Interface(i.Name) == nil && i.Sandbox != "" && len(result.Addresses(res, i.Name)) > 0 {
			rec.Interfaces = append(rec.Interfaces, model.Interface{LinkID: model.LinkID{Name: i.Name}})
		}
	}
	for i := range rec.Interfaces {
		iface := &rec.Interfaces[i]
		iface.Addrs = result.Addresses(res, iface.Name)
		have, err := container.Link(iface.Name)
		if err != nil {
			return err
		}
		if have == nil {
			continue
		}
		iface.LinkID = have.LinkID
		if l := p.Link(iface.Name); l != nil {
			if iface.Veths, err = p.vethsOf(l, have); err != nil {
				return err
			}
		}
	}
	if err := p.chooseAddress(rec); err != nil {
		return err
	}
	return p.Describe(rec, container, res)
}

// withDNS returns the result with each field that dns sets in place of the delegates'.
func withDNS(res *current.Result, dns types.DNS) *current.Result {
	out := *res
	out.DNS.Domain = cmp.Or(dns.Domain, res.DNS.Domain)
	for field, set := range map[*[]string][]string{&out.DNS.Nameservers: dns.Nameservers, &out.DNS.Search: dns.Search, &out.DNS.Options: dns.Options} {
		if len(set) > 0 {
			*field = set
		}
	}
	return &out
}

func (p *Plan) chooseAddress(rec *model.Attachment) error {
	rec.Advertise = p.advertised()
	expected := p.Config.Advertise != "" || len(p.Links) == 0
	for _, iface := range rec.Interfaces {
		l := p.Link(iface.Name)
		if l != nil && len(iface.Addrs) == 0 && l.IPAM.Type != "" {
			return cnierr.NoAddress.Errorf("%s: %s gave %s no address; check its ipam", l.Field, l.Type, iface.Name)
		}
		expected = expected || (l != nil && l.SLAAC == slaacAsked)
		if p.Config.Advertise == "" && !rec.Advertised().IsValid() && len(iface.Addrs) > 0 {
			rec.Advertise = iface.Name
		}
	}
	switch {
	case rec.Advertised().IsValid():
	case expected:
		return cnierr.NoAddress.Errorf("the delegates gave %s no address to advertise; give its plugin an ipam, or for SLAAC check the router", rec.Advertise)
	default:
		rec.Warnf("%s has no IPAM and heard no router, so there is no address to advertise; add an ipam to its plugin", rec.Advertise)
	}
	return nil
}

// vethsOf describes the host's end of a veth pair, and for a VLAN both ends of the
// pair that is its gateway.
func (p *Plan) vethsOf(l *Link, have *model.Link) ([]model.Veth, error) {
	if have.Kind != "veth" || !l.IsVeth() {
		return nil, nil
	}
	localnet := p.snat() != portmap.SNATNone
	veths := []model.Veth{{Index: have.Parent, Bridge: l.Bridge, Hairpin: l.Hairpin, Isolated: l.Isolated, Localnet: localnet && l.bridge == nil}}
	if l.Gateway && l.VLAN != 0 {
		gateway, err := p.facts.LinkNamed(l.GatewayLink())
		if gateway == nil {
			return nil, err
		}
		veths = append(veths, model.Veth{Index: gateway.Parent, Bridge: l.Bridge}, model.Veth{Index: gateway.Index, Localnet: localnet})
	}
	for i := range veths {
		link, err := p.facts.LinkAt(veths[i].Index)
		if link == nil {
			return nil, err
		}
		veths[i].Name = link.Name
		if l.VLANFiltering && veths[i].Bridge != "" {
			if veths[i].VLANs, err = p.facts.VLANs(link.Index); err != nil {
				return nil, err
			}
		}
	}
	return veths, nil
}

// Describe derives the ports and subnets of rec, whose interfaces are known, from
// their addresses and routes.
func (p *Plan) Describe(rec *model.Attachment, container Container, res *current.Result) error {
	routes, err := container.Routes()
	if err != nil {
		return err
	}
	n := p.network()
	n.Subnets, n.Links.HostLinks = nil, rec.Network.Links.HostLinks // these have their addresses
	rec.Ports, rec.Subnets = p.ports(rec), nil
	for _, iface := range rec.Interfaces {
		l := p.Link(iface.Name)
		for _, addr := range iface.Addrs {
			gateway, family := gatewayOf(res, addr), model.FamilyOf(addr.Addr())
			p.needFamily(&n, l, family)
			if l != nil && l.bridge != nil && l.Gateway && l.VLAN == 0 && gateway.IsValid() {
				addGateway(&n, l.Bridge, netip.PrefixFrom(gateway, addr.Bits()))
			}
			subnet := p.subnet(l, addr, gateway, routes.RepliesThrough(iface.Index, family))
			if subnet.SNAT != portmap.SNATNone && (!subnet.Indirect || subnet.KeepSourceOn != "") {
				subnet.Bypass = routes.SubnetsOnOtherLinks(iface.Index, addr)
			}
			switch {
			case !subnet.Peers.IsValid():
				if !slices.ContainsFunc(n.Subnets, subnet.Same) {
					n.Subnets = append(n.Subnets, subnet)
				}
			case subnet.Outbound || subnet.Masquerade || slices.Contains(rec.Ports.Targets, addr):
				rec.Subnets = append(rec.Subnets, subnet)
			}
		}
	}
	rec.Network, rec.StockRules, rec.Note = n, rec.StockRules || p.stockFirewall, p.Config.AttachmentNote
	p.describeLocalnet(rec)
	p.warn(rec)
	return nil
}

func gatewayOf(res *current.Result, addr netip.Prefix) netip.Addr {
	for _, ip := range res.IPs {
		if ip.Address.IP.Equal(addr.Addr().AsSlice()) {
			gateway, _ := netip.AddrFromSlice(ip.Gateway)
			return gateway.Unmap()
		}
	}
	return netip.Addr{}
}

func addGateway(n *model.Network, bridge string, gateway netip.Prefix) {
	for i, b := range n.Links.Bridges {
		if b.Name == bridge && !slices.Contains(b.Gateways, gateway) {
			n.Links.Bridges[i].Gateways = append(slices.Clone(b.Gateways), gateway)
		}
	}
}
