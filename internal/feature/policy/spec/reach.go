package spec

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"go4.org/netipx"

	"nomad-bridge-cni/internal/model"
)

// Path is some ports on the way from one group of endpoints to another.
type Path struct {
	From  string `json:"from"`
	To    string `json:"to"`
	Ports Ports  `json:"ports"`
}

// Paths returns who may connect to whom among the jobs, the host and the outside. It
// leaves out the host as a client, which may always connect in.
func (p *Policy) Paths(jobs []model.Job, families []model.Family) []Path {
	return p.Gains(nil, jobs, families)
}

// Gains returns the Paths that p has and other lacks. A nil other has none.
func (p *Policy) Gains(other *Policy, jobs []model.Job, families []model.Family) (paths []Path) {
	type node struct {
		name string
		// own and other are the node under each policy.
		own, other Party
	}
	nodeOf := func(e Endpoint) node {
		n := node{name: e.String(), own: p.Party(e)}
		if other != nil {
			n.other = other.Party(e)
		}
		return n
	}
	gained := func(from, to node) Ports {
		ports := openPorts(from.own, to.own)
		if other != nil && len(ports) > 0 {
			return ports.without(openPorts(from.other, to.other))
		}
		return ports
	}
	var containers []node
	for _, e := range distinct(jobs) {
		containers = append(containers, nodeOf(e))
	}
	host, world := nodeOf(Endpoint{Kind: Host}), slice(families, p, cmp.Or(other, p))
	for _, job := range containers {
		for _, to := range slices.Concat(containers, []node{host}) {
			if ports := gained(job, to); len(ports) > 0 {
				paths = append(paths, Path{job.name, to.name, ports})
			}
		}
		outside := func(addr netip.Addr) node {
			return node{own: Party{Endpoint: Endpoint{Addr: addr}}, other: Party{Endpoint: Endpoint{Addr: addr}}}
		}
		for name, ports := range world.group(func(addr netip.Addr) Ports { return gained(job, outside(addr)) }) {
			paths = append(paths, Path{job.name, name, ports})
		}
		for name, ports := range world.group(func(addr netip.Addr) Ports { return gained(outside(addr), job) }) {
			paths = append(paths, Path{name, job.name, ports})
		}
	}
	slices.SortFunc(paths, func(a, b Path) int { return cmp.Or(cmp.Compare(a.From, b.From), cmp.Compare(a.To, b.To)) })
	return paths
}

// distinct returns one container of each task group.
func distinct(jobs []model.Job) []Endpoint {
	seen := map[Endpoint]bool{}
	for _, job := range jobs {
		seen[Endpoint{Kind: Container, Job: job.Identity()}] = true
	}
	return slices.Collect(maps.Keys(seen))
}

// world is every address, in ranges within which no policy makes a difference.
type world []netipx.IPRange

func slice(families []model.Family, policies ...*Policy) (w world) {
	var starts []netip.Addr
	for _, p := range policies {
		p.eachPeer(func(peer Peer) {
			for _, r := range peer.Ranges {
				starts = append(starts, r.From(), r.To().Next())
			}
		})
	}
	slices.SortFunc(starts, netip.Addr.Compare)
	for _, family := range families {
		rest := netipx.RangeOfPrefix(netip.PrefixFrom(family.Unspecified(), 0))
		for _, start := range starts {
			if rest.Contains(start) && start != rest.From() {
				w, rest = append(w, netipx.IPRangeFrom(rest.From(), start.Prev())), netipx.IPRangeFrom(start, rest.To())
			}
		}
		w = append(w, rest)
	}
	return w
}

// group joins the ranges that have the same ports, and returns those ports by the name
// of each such group.
func (w world) group(portsOf func(netip.Addr) Ports) map[string]Ports {
	members, ports := map[string]world{}, map[string]Ports{}
	for _, r := range w {
		if open := portsOf(r.From()); len(open) > 0 {
			key := open.String()
			members[key], ports[key] = append(members[key], r), open
		}
	}
	named := map[string]Ports{}
	for key, ranges := range members {
		named[w.name(ranges)] = ports[key]
	}
	return named
}

// name describes some of the ranges as briefly as it can.
func (w world) name(part world) string {
	if len(part) == len(w) {
		return "outside"
	}
	var in, out netipx.IPSetBuilder
	for _, r := range part {
		in.AddRange(r)
		out.AddPrefix(netip.PrefixFrom(model.FamilyOf(r.From()).Unspecified(), 0))
	}
	list := func(b *netipx.IPSetBuilder) string {
		set, _ := b.IPSet() // every range is valid
		return strings.Trim(fmt.Sprint(set.Prefixes()), "[]")
	}
	families := list(&out)
	for _, r := range part {
		out.RemoveRange(r)
	}
	if except := families + " except " + list(&out); len(except) < len(list(&in)) {
		return except
	}
	return list(&in)
}

func (p *Policy) eachPeer(visit func(Peer)) {
	for _, rule := range p.Rules {
		for _, entry := range slices.Concat(rule.Entries[:]...) {
			for _, peer := range entry.Peers {
				visit(peer)
			}
		}
	}
}
