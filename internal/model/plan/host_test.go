package plan_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/policy"

	current "github.com/containernetworking/cni/pkg/types/100"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/plan"
)

const (
	ourMAC, theirMAC = "02:00:00:00:00:01", "02:00:00:00:00:99"
	// The host's links have these indexes. The container's first has index 2.
	uplinkIndex, vethIndex, bridgeIndex = 2, 7, 9
)

// host is a plan.Facts. Its first link is the uplink.
type host struct {
	links      []model.Link
	stored     *model.Network
	backend    model.Backend
	noRoute    bool
	noIPTables bool
	// err is the answer to every question about a link.
	err error
}

func newHost(edits ...func(*host)) *host {
	h := &host{backend: model.NFTables, links: []model.Link{
		{LinkID: model.LinkID{Name: "uplink0", Index: uplinkIndex}, Kind: "device", MTU: 1450},
		{LinkID: model.LinkID{Name: "veth1", Index: vethIndex}, Kind: "veth"},
	}}
	for _, edit := range edits {
		if edit != nil {
			edit(h)
		}
	}
	return h
}

func withBridge(mac string, mtu int) func(*host) {
	return func(h *host) {
		h.links = append(h.links, model.Link{LinkID: model.LinkID{Name: "br0", Index: bridgeIndex, MAC: mac}, Kind: "bridge", MTU: mtu})
	}
}

func onIPTables(h *host) { h.backend = model.IPTables }

func (h *host) find(match func(model.Link) bool) (*model.Link, error) {
	if i := slices.IndexFunc(h.links, match); i >= 0 && h.err == nil {
		return new(h.links[i]), nil
	}
	return nil, h.err
}

func (h *host) LinkNamed(name string) (*model.Link, error) {
	return h.find(func(l model.Link) bool { return l.Name == name })
}

func (h *host) LinkAt(index int) (*model.Link, error) {
	return h.find(func(l model.Link) bool { return l.Index == index })
}

func (h *host) Uplink() (*model.Link, error) {
	return h.find(func(model.Link) bool { return !h.noRoute })
}

// LinkTo has the bridge lead to every address, if there is one.
func (h *host) LinkTo(netip.Addr) *model.Link {
	link, _ := h.LinkNamed("br0")
	return link
}

func (h *host) UsableAddrs(int) ([]netip.Prefix, error) { return nil, h.err }
func (h *host) VLANs(int) ([]model.VLAN, error)         { return nil, h.err }
func (h *host) IsLocal(addr netip.Addr) bool {
	return addr.IsLoopback() || addr.String() == "192.0.2.10"
}
func (h *host) StrictReversePath(string) bool { return false }
func (h *host) StableMAC(string) string       { return ourMAC }
func (h *host) Stored() *model.Network        { return h.stored }
func (h *host) HasIPTables() bool             { return !h.noIPTables }
func (h *host) DefaultBackend() model.Backend { return h.backend }

// container is a plan.Container.
type container struct {
	links  map[string]*model.Link
	routes model.RouteTable
}

func (c *container) Link(name string) (*model.Link, error) { return c.links[name], nil }
func (c *container) Routes() (model.RouteTable, error)     { return c.routes, nil }

// delegate stands for the delegates' work. Each interface gets the nth address of
// each of its ranges, and the first interface gets the default routes.
func delegate(p *plan.Plan, nth int) (*container, *current.Result) {
	c, res := &container{links: map[string]*model.Link{}}, &current.Result{CNIVersion: "1.0.0"}
	for i, l := range p.Links {
		link := &model.Link{LinkID: model.LinkID{Name: l.Name, Index: 2 + i}, Kind: l.Type, Parent: uplinkIndex}
		if l.MakesVeth() {
			link.Kind, link.Parent = "veth", vethIndex
		}
		c.links[l.Name] = link
		res.Interfaces = append(res.Interfaces, &current.Interface{Name: l.Name, Sandbox: "/run/netns/web"})
		for _, r := range l.IPAM.Ranges {
			addr := r.First
			for range nth {
				addr = addr.Next()
			}
			res.IPs = append(res.IPs, &current.IPConfig{
				Interface: new(i), Address: *model.IPNet(netip.PrefixFrom(addr, r.Subnet.Bits())), Gateway: r.Gateway.AsSlice(),
			})
			c.routes = append(c.routes, model.TableRoute{Dst: r.Subnet, Link: link.Index})
			if i == 0 {
				c.routes = append(c.routes, model.TableRoute{Dst: netip.PrefixFrom(model.FamilyOf(addr).Unspecified(), 0), Link: link.Index})
			}
		}
	}
	return c, res
}

// Parts of configurations.
const (
	ipam     = `"ipam": {"type": "host-local", "subnet": "10.1.0.0/24"}`
	gateway  = `{"type": "bridge", "bridge": "br0", "isGateway": true, "ipMasq": true, ` + ipam + `}`
	macvlan  = `{"type": "macvlan", ` + ipam + `}`
	firewall = `{"type": "firewall"}`
	portMap  = `{"type": "portmap"}`
	// shorthand is the default list, with the bridge and subnet of gateway.
	shorthand = `"bridge": "br0", "subnets": ["10.1.0.0/24"]`
)

func delegates(entries ...string) string { return `"delegates": [` + strings.Join(entries, ", ") + `]` }

func ports(protocol string, hostPorts ...int) string {
	var list []string
	for _, port := range hostPorts {
		list = append(list, fmt.Sprintf(`{"protocol": %q, "hostPort": %d, "containerPort": 80}`, protocol, port))
	}
	return `"runtimeConfig": {"portMappings": [` + strings.Join(list, ", ") + `]}`
}

func parse(t *testing.T, keys ...string) *config.Network {
	t.Helper()
	text := `{"cniVersion": "1.0.0", "name": "apps", "type": "nomad-bridge-cni", ` + strings.Join(keys, ", ") + `}`
	cfg, err := schema.Parse([]byte(text))
	if err != nil {
		t.Fatalf("%s: %v", text, err)
	}
	return cfg
}

var call = config.Call{Command: config.Add, ContainerID: "web", IfName: "eth0"}

// add plans an ADD and completes its record.
func add(t *testing.T, h *host, cfg *config.Network, nth int) (*plan.Plan, *model.Attachment) {
	t.Helper()
	p := plan.New(cfg, call, h)
	if p.Fault != nil {
		t.Fatal(p.Fault)
	}
	rec := p.Intent(model.NoSandbox, nil)
	c, res := delegate(p, nth)
	if err := p.Complete(rec, c, res); err != nil {
		t.Fatal(err)
	}
	return p, rec
}

// schema has the keys that the plugin has.
var schema = config.Schema{policy.Feature{}, cluster.Feature{}}

func (*host) SearchDomains() []string { return nil }
