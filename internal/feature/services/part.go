package services

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/feature/services/balancer"
	"nomad-bridge-cni/internal/feature/services/catalog"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// SinkName is the link that holds the routes of the ranges.
const SinkName = "nomad-cni-svc"

// Part is the feature's share of a snapshot of the ledger. Which networks have services is not in here: those
// are the ones that have Virtual ranges.
type Part struct {
	revision uint32
	// shards are those that have been read. It is nil if none has, as in nearly every call.
	shards map[Shard][]balancer.Service
	// whole means that all have.
	whole bool
	// thorough means that the kernel's maps are to be compared even if they have the stored revision.
	thorough bool
}

func partOf(s desired.Snapshot) Part { return desired.PartOf[Part](s) }

// content returns nil if no service has been read.
func (p Part) content() *balancer.Content {
	if p.shards == nil {
		return nil
	}
	content := &balancer.Content{Revision: p.revision, Whole: p.whole}
	for _, shard := range slices.Sorted(maps.Keys(p.shards)) {
		content.Services = append(content.Services, p.shards[shard]...)
	}
	return content
}

func forKernel(services []catalog.Service) (all []balancer.Service) {
	for _, s := range services {
		all = append(all, balancer.ServicesOf(s)...)
	}
	return all
}

// Served returns the networks whose containers may use services: the stored ones, and then the copies that
// containers keep.
func Served(s desired.Snapshot) []model.Network {
	return slices.DeleteFunc(s.InForce(), func(n model.Network) bool { return n.Virtual == nil })
}

// RangesInForce returns the service ranges of the served networks, sorted. There is normally one for each family. After
// the operator has changed them, the old ones stay for as long as a stored network or a container has them.
func RangesInForce(s desired.Snapshot) (ranges []netip.Prefix) {
	for _, n := range Served(s) {
		for _, r := range n.Virtual {
			if r.Addr().Is4() || n.Serves(model.IPv6) {
				ranges = model.Union(ranges, r)
			}
		}
	}
	slices.SortFunc(ranges, netip.Prefix.Compare)
	return ranges
}

// designOf returns the design of the table. It has no ranges if no network is served.
func designOf(s desired.Snapshot) balancer.Design {
	design := balancer.Design{Ranges: RangesInForce(s)}
	if len(design.Ranges) == 0 {
		return design
	}
	rules := desired.Of(s, desired.Facts{}).Rules
	design.Subnets = rules.Subnets
	design.Joined = rules.Joined
	design.Audiences = audiencesOf(Served(s))
	return design
}

// audiencesOf returns one for each cluster network, and then one for the rest. No order depends on which
// container came last.
func audiencesOf(networks []model.Network) (audiences []balancer.Audience) {
	clients := map[string][]balancer.Clients{}
	for _, n := range networks {
		var cluster string
		if n.Spans != nil {
			cluster = n.Name
		}
		clients[cluster] = model.Union(clients[cluster], clientsOf(n)...)
	}
	for _, cluster := range slices.Backward(slices.Sorted(maps.Keys(clients))) {
		slices.SortFunc(clients[cluster], func(a, b balancer.Clients) int {
			return cmp.Or(a.Subnet.Compare(b.Subnet), cmp.Compare(a.Link, b.Link))
		})
		audiences = append(audiences, balancer.Audience{Network: cluster, Clients: clients[cluster]})
	}
	return audiences
}

func clientsOf(n model.Network) (clients []balancer.Clients) {
	for _, subnet := range n.Subnets {
		if subnet.Routed {
			clients = append(clients, balancer.Clients{Subnet: subnet.Prefix, Link: subnet.Link})
		}
	}
	return clients
}

// Needs implements desired.Part. An instance's reply to a neighbour on its bridge must pass netfilter, which
// gives it the service's address as its source.
func (Part) Needs(s desired.Snapshot) (needs desired.Needs) {
	for _, n := range Served(s) {
		needs.Watched = []string{SinkName}
		for _, bridge := range n.Links.Bridges {
			if slices.ContainsFunc(clientsOf(n), func(c balancer.Clients) bool { return c.Link == bridge.Name }) {
				needs.Filtered = model.Union(needs.Filtered, bridge.Name)
			}
		}
	}
	slices.Sort(needs.Filtered)
	return needs
}

// AddTo implements desired.Part.
func (Part) AddTo(*model.Directory, desired.Snapshot) {}
