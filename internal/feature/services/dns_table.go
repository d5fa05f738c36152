package services

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// The limits on a container's queries. The kernel drops what is beyond them, so that it takes no room in the
// resolver's socket, which all containers of a subnet share.
const (
	// QueryBurst is how many it may send at once.
	QueryBurst = 2000
	// QueryRate is how many it may send each second after that.
	QueryRate = 5000
	// LongestQuery is in bytes.
	LongestQuery = 1024
)

const (
	resolverTable = "nomad_cni_services_dns"
	// setRates has the recent clients, each with a rate limiter of its own.
	setRates = "rates"
	// setDropped has the gateways, and counts what the limits drop on its way to each.
	setDropped = "dropped"

	chainToResolver = "to_resolver"
	chainLimit      = "limit"
	chainOverLimit  = "over_limit"
)

// Nameservers returns the gateways at which the containers of these networks ask for names. Their order
// does not depend on that of the networks.
func Nameservers(networks []model.Network) (gateways []model.Gateway) {
	for _, n := range networks {
		if n.Nameserver != nil {
			gateways = model.Union(gateways, n.Gateways()...)
		}
	}
	slices.SortFunc(gateways, func(a, b model.Gateway) int {
		return cmp.Or(a.Addr.Compare(b.Addr), a.Subnet.Compare(b.Subnet), cmp.Compare(a.Link, b.Link))
	})
	return gateways
}

// addResolver asks for the table in front of the resolver's sockets. That stays for as long as a container
// runs that has been given the resolver.
func addResolver(wants *reconcile.Wants, s desired.Snapshot) {
	design := resolverDesign{Gateways: Nameservers(s.InForce())}
	if len(design.Gateways) == 0 {
		return
	}
	table := nft.Table{TableID: nft.Inet(resolverTable), Design: design}
	for _, addr := range design.addrs() {
		table.Elements = append(table.Elements, nft.Element{Set: nft.FamilyOf(addr).Set(setDropped), Key: nft.Key(addr.AsSlice())})
	}
	wants.Tables.Want = append(wants.Tables.Want, table)
}

// DroppedQueries returns how many the limits have dropped since the table was written.
func DroppedQueries(ctx context.Context) (sum uint64, err error) {
	var conn nft.Conn
	defer conn.Close()
	for _, f := range nft.Families() {
		gateways, err := conn.ReadSet(ctx, nft.Inet(resolverTable), f.Set(setDropped))
		if err != nil {
			return 0, err
		}
		for _, gateway := range gateways {
			sum += gateway.Packets
		}
	}
	return sum, nil
}

// resolverDesign is the nft.Design of that table:
//
//	prerouting, output   lead to to_resolver
//	to_resolver          sends TCP to the resolver's own port, and keeps UDP from a job that maps port 53
//	input                drops strangers, and what is beyond a container's limits
type resolverDesign struct{ Gateways []model.Gateway }

func (d resolverDesign) addrs() (addrs []netip.Addr) {
	for _, g := range d.Gateways {
		addrs = model.Union(addrs, g.Addr)
	}
	return addrs
}

// Build implements nft.Design.
func (d resolverDesign) Build() (nft.Layout, error) {
	var b nft.Builder
	for _, f := range nft.Families() {
		addLimits(&b, f)
	}
	d.addTranslation(&b)
	d.addInput(&b)
	return b.Layout, nil
}

func toAddr(addr netip.Addr) nft.Exprs {
	f := nft.FamilyOf(addr)
	return slices.Concat(f.Packet(), f.Dst().Is(addr.AsSlice()...))
}

func toPort(protocol byte, port uint16) nft.Exprs {
	return slices.Concat(nft.Protocol().Is(protocol), nft.DstPort().Is(nft.Big16(port)...))
}

// fromClients matches the packets of a gateway's own containers. It tests the link, since a source can be forged.
func fromClients(g model.Gateway) nft.Exprs {
	link := nft.LinkName(g.Link)
	if g.Link == "" {
		veths, _ := model.PTPLinks.Prefix()
		link = []byte(veths)
	}
	return slices.Concat(nft.FamilyOf(g.Addr).Src().Inside(g.Subnet), nft.InLink().Is(link...))
}

// addTranslation comes before the chains of mapped ports. Only a connection's first translation counts, so one
// that changes nothing keeps them from taking it.
func (d resolverDesign) addTranslation(b *nft.Builder) {
	const priority = -125
	translate := b.Chain(chainToResolver)
	containers := b.Translating("prerouting", nftables.ChainHookPrerouting, priority)
	host := b.Translating("output", nftables.ChainHookOutput, priority)
	for _, g := range d.Gateways {
		containers(toAddr(g.Addr), fromClients(g), nft.GoTo(chainToResolver))
	}
	for _, addr := range d.addrs() {
		host(toAddr(addr), nft.GoTo(chainToResolver))
		translate(toAddr(addr), toPort(unix.IPPROTO_UDP, model.DNSPort), nft.RedirectTo(netip.AddrPortFrom(addr, model.DNSPort)))
		translate(toAddr(addr), toPort(unix.IPPROTO_TCP, model.DNSPort), nft.RedirectTo(netip.AddrPortFrom(addr, model.ResolverTCPPort)))
	}
}

func (d resolverDesign) addInput(b *nft.Builder) {
	const chainAdmit = "admit"
	admit := b.Chain(chainAdmit)
	admit(nft.InLink().Is(nft.LinkName("lo")...), nft.Accept())
	for _, g := range d.Gateways {
		admit(toAddr(g.Addr), fromClients(g), nft.GoTo(nft.FamilyOf(g.Addr).Set(chainLimit)))
	}
	admit(nft.Drop())

	input := b.Hooked("input", nftables.ChainHookInput, *nftables.ChainPriorityFilter)
	for _, addr := range d.addrs() {
		input(toAddr(addr), toPort(unix.IPPROTO_UDP, model.DNSPort), nft.GoTo(chainAdmit))
		input(toAddr(addr), toPort(unix.IPPROTO_TCP, model.ResolverTCPPort), nft.GoTo(chainAdmit))
	}
}

// addLimits counts datagrams and new connections. The resolver itself paces the queries within a connection.
func addLimits(b *nft.Builder, f nft.Family) {
	const udpHeaderSize, udpLengthAt = 8, 4
	rates := b.Set(f.Set(setRates), f.AddrType())
	rates.Timeout = 10 * time.Second
	rates.Size = 1<<16 - 1
	b.Set(f.Set(setDropped), f.AddrType()).Counter = true

	overLimit := b.Chain(f.Set(chainOverLimit))
	overLimit(f.Packet(), nft.In(f.Set(setDropped), f.Dst())) // The lookup itself counts the packet.
	overLimit(nft.Drop())

	udpLength := nft.Payload(nftables.TypeInetService, expr.PayloadBaseTransportHeader, udpLengthAt)
	tooLong := udpLength.Between(nft.Big16(udpHeaderSize+LongestQuery+1), nft.Big16(1<<16-1))
	limiter := &expr.Limit{Type: expr.LimitTypePkts, Rate: QueryRate, Unit: expr.LimitTimeSecond, Burst: QueryBurst, Over: true}
	tooFast := &expr.Dynset{SrcRegKey: 1, SetName: rates.Name, Operation: unix.NFT_DYNSET_OP_UPDATE, Exprs: nft.Exprs{limiter}}

	limit := b.Chain(f.Set(chainLimit))
	limit(nft.Protocol().Is(unix.IPPROTO_TCP), nft.Established(), nft.Accept())
	limit(nft.Protocol().Is(unix.IPPROTO_UDP), tooLong, nft.GoTo(f.Set(chainOverLimit)))
	limit(f.Packet(), nft.Concatenate(f.Src()), nft.Exprs{tooFast}, nft.GoTo(f.Set(chainOverLimit)))
}
