package desired_test

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"go4.org/netipx"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
	"nomad-bridge-cni/pkg/portmap"
)

// kind is how a network's containers are linked to the host.
type kind int

const (
	bridged    kind = iota // a bridge that is their gateway
	ptp                    // a routed veth each
	hostAccess             // macvlan, with a host-side link
	lan                    // a bridge that is no gateway, so each container is a subnet
)

// conflist is the settings from which the tests build networks and records.
type conflist struct {
	name string
	kind kind
	// link numbers the bridge or master. subnet is the n of 10.n.0.0/24 and fd00:n::/64.
	link, subnet int
	dualStack    bool
	backend      model.Backend
	mtu          int
	ipMasq       bool
	snat         portmap.SNAT
	adminChain   string
	refusePorts  bool
	access       model.Access
	// opens is the firewall entry's default. stockFirewall leaves that entry to stock.
	opens, stockFirewall bool
	// private makes a masqueraded subnet answer only at its mapped ports by default.
	private bool
}

// apps is a bridge network with the usual settings.
var apps = conflist{name: "apps", subnet: 1, backend: model.NFTables, mtu: 1500, ipMasq: true, snat: portmap.SNATHairpin}

var (
	office    = []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}
	partners  = []netip.Prefix{netip.MustParsePrefix("198.51.100.0/24"), netip.MustParsePrefix("2001:db8:1::/64")}
	published = model.Access{Ingress: model.IngressPublished}
)

func (c conflist) with(edit func(*conflist)) conflist {
	edit(&c)
	return c
}

func (c conflist) routed() bool { return c.kind == bridged || c.kind == ptp }

func (c conflist) linkName() string {
	switch c.kind {
	case ptp:
		return ""
	case hostAccess:
		return fmt.Sprint("nbh-", c.name, c.link)
	default:
		return fmt.Sprint("br", c.link)
	}
}

// addrs returns the addresses that end in host.
func (c conflist) addrs(host int) []netip.Prefix {
	addrs := []netip.Prefix{netip.PrefixFrom(netip.AddrFrom4([4]byte{10, byte(c.subnet), 0, byte(host)}), 24)}
	if c.dualStack {
		addrs = append(addrs, netip.PrefixFrom(netip.AddrFrom16([16]byte{0xfd, 3: byte(c.subnet), 15: byte(host)}), 64))
	}
	return addrs
}

func (c conflist) network() model.Network {
	n := model.Network{Name: c.name, Backend: c.backend, Access: c.access, RefusePorts: c.refusePorts}
	pool := model.Pool{Dir: "/leases/" + c.name, Link: c.linkName(), Routed: c.routed()}
	for _, gateway := range c.addrs(1) {
		prefix := gateway.Masked()
		n.Chains = append(n.Chains, model.SharedChains{
			Backend: c.backend, Family: model.FamilyOf(prefix.Addr()), MarkBit: portmap.DefaultMarkBit, AdminChain: c.adminChain,
		})
		pool.Ranges = append(pool.Ranges, model.Range{Subnet: prefix, First: gateway.Addr(), Last: netipx.PrefixLastIP(prefix), Gateway: gateway.Addr()})
		if c.kind != lan {
			n.Subnets = append(n.Subnets, model.Subnet{
				Backend: c.backend, Prefix: prefix, Link: c.linkName(), Routed: c.routed(),
				Outbound: c.routed() && !c.stockFirewall, OpenByDefault: c.routed() && c.opens && !c.stockFirewall,
				Masquerade: c.ipMasq && c.routed(), Private: c.private && c.ipMasq && c.routed(), SNAT: c.snat, Indirect: !c.routed() && c.snat != portmap.SNATNone,
			}.WithAccess(model.Access{}))
		}
	}
	n.Pools, n.Links.Forward4, n.Links.Forward6 = []model.Pool{pool}, c.kind != lan, c.kind != lan && c.dualStack
	bridge := model.Bridge{Name: c.linkName(), MAC: "02:00:00:00:00:01", MTU: c.mtu, Localnet: c.snat != portmap.SNATNone}
	switch c.kind {
	case bridged:
		bridge.Gateways = c.addrs(1)
		n.Links.Bridges = []model.Bridge{bridge}
	case lan:
		n.Links.Bridges = []model.Bridge{bridge}
	case hostAccess:
		n.Links.HostLinks = []model.HostLink{{Name: c.linkName(), Kind: "macvlan", Parent: fmt.Sprint("eth", c.link), MTU: c.mtu}}
	case ptp:
	}
	return n
}

// hostLink returns the host-side link of a hostAccess network, with its address.
func (c conflist) hostLink() model.HostLink {
	link := c.network().Links.HostLinks[0]
	link.Addrs = []netip.Addr{c.addrs(250)[0].Addr()}
	return link
}

// intent returns the record of an ADD that has begun.
func (c conflist) intent(id string, mappings ...portmap.Mapping) *model.Attachment {
	rec := &model.Attachment{ContainerID: id, IfName: "eth0", Network: c.network(), Phase: model.Adding}
	if len(mappings) > 0 {
		rec.Ports = model.Ports{Mappings: mappings, SNAT: c.snat, Backend: c.backend}
	}
	return rec
}

// attach returns the record of a running container whose addresses end in host.
func (c conflist) attach(id string, host int, mappings ...portmap.Mapping) *model.Attachment {
	rec := c.intent(id, mappings...)
	rec.Phase, rec.Order = model.Attached, time.Duration(host)
	iface := model.Interface{Addrs: c.addrs(host)}
	switch c.kind {
	case hostAccess:
		iface.HostLink, rec.Network.Links.HostLinks = c.linkName(), []model.HostLink{c.hostLink()}
	default:
		iface.Veths = []model.Veth{{Name: "veth-" + id, Bridge: c.linkName(), Localnet: c.kind == ptp && c.snat != portmap.SNATNone}}
	}
	rec.Interfaces = []model.Interface{iface}
	if len(mappings) > 0 {
		rec.Ports.Targets = iface.Addrs
	}
	for _, addr := range iface.Addrs {
		if c.kind == lan && (c.ipMasq || len(mappings) > 0) {
			rec.Subnets = append(rec.Subnets, model.Subnet{
				Backend: c.backend, Prefix: model.HostPrefix(addr.Addr()), Peers: addr.Masked(), Masquerade: c.ipMasq, SNAT: c.snat,
			})
		}
	}
	return rec
}

func tcp(port uint16) portmap.Mapping {
	return portmap.Mapping{Protocol: portmap.TCP, HostPort: port, ContainerPort: 80}
}

// ledgerOf returns a ledger that stores the networks. The records go in by Order.
func ledgerOf(stored []conflist, records ...*model.Attachment) (s desired.Snapshot) {
	for _, c := range stored {
		s = s.WithNetwork(c.network())
	}
	for _, rec := range records {
		s = s.With(rec)
	}
	return s
}

// generator makes a random ledger, and random calls on it. It draws from few values,
// so that networks share bridges and subnets, and containers addresses and ports. It
// keeps to no guard, since a ledger may have been left by an earlier release.
type generator struct {
	*rand.Rand
	// versions holds every version of every network's conflist.
	versions []conflist
	clock    time.Duration
	ledger   desired.Snapshot
}

func pick[T any](g *generator, values ...T) T { return values[g.IntN(len(values))] }

func (g *generator) oneIn(n int) bool { return g.IntN(n) == 0 }

func newGenerator(seed uint64) *generator {
	g := &generator{Rand: rand.New(rand.NewPCG(seed, 1))}
	for _, name := range []string{"apps", "batch", "edge"}[:1+g.IntN(3)] {
		c := apps
		c.name, c.kind, c.link, c.subnet = name, pick(g, bridged, bridged, bridged, ptp, hostAccess, hostAccess, lan), g.IntN(2), 1+g.IntN(2)
		c.backend, c.dualStack, c.refusePorts, c.access = pick(g, model.NFTables, model.IPTables), g.oneIn(3), g.oneIn(3), g.access()
		c.opens, c.private = g.oneIn(2), !g.oneIn(3)
		g.versions = append(g.versions, c)
		for g.oneIn(2) {
			c = g.edit(c)
			g.versions = append(g.versions, c)
		}
		// Now and then a file is lost.
		if !g.oneIn(8) {
			g.ledger = g.ledger.WithNetwork(c.network())
		}
		if c.kind == hostAccess && !g.oneIn(3) {
			g.ledger.HostLeases = append(g.ledger.HostLeases, model.HostLease{Link: c.hostLink(), Releasing: g.oneIn(8)})
		}
	}
	for i := range g.IntN(10) {
		c, id := pick(g, g.versions...), fmt.Sprint("c", i)
		switch phase := pick(g, model.Attached, model.Attached, model.Attached, model.Attached, model.Adding, model.Dead, model.Removing); phase {
		case model.Adding:
			g.ledger = g.ledger.With(c.intent(id, g.mappings()...))
		default:
			rec := g.attach(c, id, g.mappings()).In(phase)
			if g.ledger = g.ledger.With(rec); phase == model.Attached && g.oneIn(10) {
				g.ledger = g.ledger.With(intentToExtend(rec))
			}
		}
	}
	return g
}

// intentToExtend returns the record of a call that adds to a running attachment.
func intentToExtend(rec *model.Attachment) *model.Attachment {
	intent := rec.In(model.Adding)
	intent.Order = 0
	return intent
}

func (g *generator) access() model.Access {
	return model.Access{Ingress: pick(g, "", model.IngressOpen, model.IngressPublished), AllowFrom: pick(g, nil, nil, office, partners)}
}

func (g *generator) edit(c conflist) conflist {
	return c.with(pick(g,
		func(c *conflist) { c.ipMasq = !c.ipMasq },
		func(c *conflist) { c.snat = pick(g, portmap.SNATNone, portmap.SNATAll) },
		func(c *conflist) { c.mtu = pick(g, 1400, 9000) },
		func(c *conflist) { c.backend = pick(g, model.NFTables, model.IPTables) },
		func(c *conflist) { c.dualStack = !c.dualStack },
		func(c *conflist) { c.link, c.subnet = g.IntN(2), 1+g.IntN(2) },
		func(c *conflist) { c.opens = !c.opens },
		func(c *conflist) { c.private = !c.private },
		func(c *conflist) { c.stockFirewall = !c.stockFirewall },
		func(c *conflist) { c.adminChain = "ADMIN" },
		func(c *conflist) { c.access = g.access() },
	))
}

func (g *generator) mappings() (mappings []portmap.Mapping) {
	for _, port := range g.Perm(6)[:g.IntN(3)] {
		mappings = append(mappings, portmap.Mapping{
			Protocol: pick(g, portmap.TCP, portmap.TCP, portmap.UDP), HostPort: uint16(8080 + port), ContainerPort: 80,
			HostIP: pick(g, netip.Addr{}, netip.Addr{}, netip.IPv4Unspecified(), netip.MustParseAddr("192.0.2.10"), netip.MustParseAddr("2001:db8::10")),
		})
	}
	return mappings
}

func (g *generator) attach(c conflist, id string, mappings []portmap.Mapping) *model.Attachment {
	rec := c.attach(id, 2+g.IntN(12), mappings...)
	g.clock++
	rec.Order, rec.StockRules = g.clock, g.oneIn(10)
	if len(mappings) > 0 && g.oneIn(8) {
		stub := netip.AddrPortFrom(netip.MustParseAddr("127.0.0.53"), mappings[0].HostPort)
		rec.Ports.Spared = []model.Listener{{Protocol: mappings[0].Protocol, At: stub}}
	}
	// The container's default route leads through another interface.
	if len(rec.Network.Subnets) > 0 && c.snat != portmap.SNATNone && g.oneIn(12) {
		rec.Network.Subnets[0].Indirect = true
	}
	return rec
}

// next returns a record that some call could put into the ledger.
func (g *generator) next() *model.Attachment {
	if len(g.ledger.Attachments) == 0 || g.oneIn(3) {
		c, id := pick(g, g.versions...), fmt.Sprint("new", g.clock)
		if g.clock++; g.oneIn(2) {
			return c.intent(id, g.mappings()...)
		}
		return g.attach(c, id, g.mappings()) // a container that is taken over
	}
	old := pick(g, g.ledger.Attachments...)
	if old.Phase == model.Adding && len(old.Addrs()) == 0 && !g.oneIn(4) {
		revision := old.Network.Revision()
		at := slices.IndexFunc(g.versions, func(c conflist) bool { return c.network().Revision() == revision })
		return g.attach(g.versions[at], old.ContainerID, old.Ports.Mappings)
	}
	if old.Phase != model.Attached || g.oneIn(2) {
		return old.In(model.Removing)
	}
	if g.oneIn(4) {
		return intentToExtend(old)
	}
	repeated := old.In(model.Attached)
	g.clock++
	repeated.Order, repeated.Ports.Mappings, repeated.Ports.Targets = g.clock, g.mappings(), old.Interfaces[0].Addrs
	repeated.Ports.Backend = cmp.Or(old.Ports.Backend, old.Network.Backend)
	return repeated
}

// shuffled returns the ledger's attachments in a random order.
func (g *generator) shuffled() []*model.Attachment {
	records := slices.Clone(g.ledger.Attachments)
	g.Shuffle(len(records), func(i, j int) { records[i], records[j] = records[j], records[i] })
	return records
}
