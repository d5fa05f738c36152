package plan

import (
	"net/netip"
	"slices"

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
	res = p.withDNS(res)
	rec.Result = config.Marshal(res)
	rec.LinksBefore = nil

	addUnplannedInterfaces(rec, res)
	for i := range rec.Interfaces {
		if err := p.completeInterface(&rec.Interfaces[i], container, res); err != nil {
			return err
		}
	}
	rec.Advertise = p.advertised()
	if err := p.checkIPAMGaveAddrs(rec); err != nil {
		return err
	}
	if err := p.settleAdvertised(rec); err != nil {
		return err
	}
	return p.Describe(rec, container, res)
}

// addUnplannedInterfaces adds those of the container's interfaces that only the result tells of, if
// they have an address.
func addUnplannedInterfaces(rec *model.Attachment, res *current.Result) {
	for _, reported := range res.Interfaces {
		onHost := reported.Sandbox == ""
		if onHost || rec.Interface(reported.Name) != nil {
			continue
		}
		if len(result.Addresses(res, reported.Name)) > 0 {
			rec.Interfaces = append(rec.Interfaces, interfaceNamed(reported.Name))
		}
	}
}

// completeInterface fills in an interface's addresses, its index and MAC, and its veths on the host.
func (p *Plan) completeInterface(iface *model.Interface, container Container, res *current.Result) error {
	iface.Addrs = result.Addresses(res, iface.Name)
	made, err := container.Link(iface.Name)
	if err != nil || made == nil {
		return err
	}
	iface.LinkID = made.LinkID
	if l := p.Link(iface.Name); l != nil {
		iface.Veths, err = p.vethsOf(l, made)
	}
	return err
}

// checkIPAMGaveAddrs fails if an interface has an IPAM plugin and yet no address.
func (p *Plan) checkIPAMGaveAddrs(rec *model.Attachment) error {
	for _, iface := range rec.Interfaces {
		l := p.Link(iface.Name)
		if l != nil && l.IPAM.Type != "" && len(iface.Addrs) == 0 {
			return cnierr.NoAddress.Errorf("%s: %s gave %s no address; check its ipam", l.Field, l.Type, iface.Name)
		}
	}
	return nil
}

// settleAdvertised deals with an advertised interface that has no address. Unless the configuration
// has named it, the first interface that has one takes its place.
func (p *Plan) settleAdvertised(rec *model.Attachment) error {
	if rec.Advertised().IsValid() {
		return nil
	}
	if p.Config.Advertise == "" {
		for _, iface := range rec.Interfaces {
			if len(iface.Addrs) > 0 {
				rec.Advertise = iface.Name
				return nil
			}
		}
	}
	if p.expectsAddress(rec) {
		return cnierr.NoAddress.Errorf("the delegates gave %s no address to advertise; "+
			"give its plugin an ipam, or for SLAAC check the router", rec.Advertise)
	}
	rec.Warnf("%s has no IPAM and heard no router, so there is no address to advertise; add an ipam to its plugin", rec.Advertise)
	return nil
}

// expectsAddress reports whether a container with no address to advertise is a failure. A link with
// neither IPAM nor SLAAC may be meant to have none.
func (p *Plan) expectsAddress(rec *model.Attachment) bool {
	if p.Config.Advertise != "" || len(p.Links) == 0 {
		return true
	}
	return slices.ContainsFunc(rec.Interfaces, func(iface model.Interface) bool {
		l := p.Link(iface.Name)
		return l != nil && l.SLAAC == slaacAsked
	})
}

// vethsOf describes the host's end of the container's veth pair, and for a VLAN both ends of the
// pair that is its gateway. It returns none if one of them is gone.
func (p *Plan) vethsOf(l *Link, made *model.Link) ([]model.Veth, error) {
	if made.Kind != "veth" || !l.MakesVeth() {
		return nil, nil
	}
	localnet := p.snat() != portmap.SNATNone
	veths := []model.Veth{{
		Index:    made.Parent,
		Bridge:   l.Bridge,
		Hairpin:  l.Hairpin,
		Isolated: l.Isolated,
		Localnet: l.bridge == nil && p.servesLocalhost(),
	}}
	if l.gatewayOnVLAN() {
		gateway, err := p.facts.LinkNamed(l.GatewayLink())
		if gateway == nil {
			return nil, err
		}
		bridgeEnd := model.Veth{Index: gateway.Parent, Bridge: l.Bridge}
		gatewayEnd := model.Veth{Index: gateway.Index, Localnet: localnet}
		veths = append(veths, bridgeEnd, gatewayEnd)
	}
	for i := range veths {
		veth := &veths[i]
		link, err := p.facts.LinkAt(veth.Index)
		if link == nil {
			return nil, err
		}
		veth.Name = link.Name
		if l.VLANFiltering && veth.Bridge != "" {
			veth.VLANs, err = p.facts.VLANs(link.Index)
			if err != nil {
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
	n.Subnets = nil
	n.Links.HostLinks = rec.Network.Links.HostLinks // unlike the plan's, these have their leased addresses
	rec.Network = n
	rec.Subnets = nil
	rec.Ports = p.ports(rec)
	rec.StockRules = rec.StockRules || p.stockFirewall
	rec.Note = p.Config.AttachmentNote

	for _, iface := range rec.Interfaces {
		for _, addr := range iface.Addrs {
			p.describeAddr(rec, iface, addr, gatewayOf(res, addr), routes)
		}
	}
	p.describeLocalnet(rec)
	p.warn(rec)
	return nil
}

// describeAddr adds to rec what one of its addresses needs: chains, a gateway and a subnet.
func (p *Plan) describeAddr(rec *model.Attachment, iface model.Interface, addr netip.Prefix, gateway netip.Addr, routes model.RouteTable) {
	l := p.Link(iface.Name)
	family := model.FamilyOf(addr.Addr())
	p.addFamily(&rec.Network, l, family)
	if l != nil && l.gatewayOnBridge() && gateway.IsValid() {
		addGateway(&rec.Network, l.Bridge, netip.PrefixFrom(gateway, addr.Bits()))
	}

	subnet := p.subnet(address{link: l, prefix: addr, gateway: gateway, carriesReplies: routes.RepliesThrough(iface.Index, family)})
	masqueradesAllClients := subnet.Indirect && subnet.KeepSourceOn == ""
	if subnet.SNAT != portmap.SNATNone && !masqueradesAllClients {
		subnet.Bypass = routes.SubnetsOnOtherLinks(iface.Index, addr)
	}
	addSubnet(rec, subnet, addr)
}

// addSubnet adds the subnet of addr to rec's copy of the network if other containers share it. If it
// holds addr alone, it is added to rec itself, provided that it needs any rule.
func addSubnet(rec *model.Attachment, subnet model.Subnet, addr netip.Prefix) {
	shared := !subnet.Peers.IsValid()
	if shared {
		if !slices.ContainsFunc(rec.Network.Subnets, subnet.Same) {
			rec.Network.Subnets = append(rec.Network.Subnets, subnet)
		}
		return
	}
	if subnet.Outbound || subnet.Masquerade || slices.Contains(rec.Ports.Targets, addr) {
		rec.Subnets = append(rec.Subnets, subnet)
	}
}

// gatewayOf returns the gateway that the result gives for an address. It is not valid if there is none.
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
		if b.Name == bridge {
			n.Links.Bridges[i].Gateways = with(b.Gateways, gateway)
		}
	}
}
