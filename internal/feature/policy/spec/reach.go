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

// Paths returns who may connect to whom among the jobs, the host, the outside and the domains. It
// leaves out the host as a client, which may always connect in.
func (p *Policy) Paths(jobs []model.Job, families []model.Family) []Path {
	return p.Gains(nil, jobs, families)
}

// Gains returns the Paths that p has and other lacks. A nil other has none.
func (p *Policy) Gains(other *Policy, jobs []model.Job, families []model.Family) (paths []Path) {
	c := comparison{own: p, other: other}
	var containers []node
	for _, e := range distinct(jobs) {
		containers = append(containers, c.nodeOf(e))
	}
	servers := slices.Concat(containers, []node{c.nodeOf(Endpoint{Kind: Host})})
	world := worldOf(families, p, cmp.Or(other, p))
	for _, job := range containers {
		for _, to := range servers {
			if ports := c.gained(job, to); len(ports) > 0 {
				paths = append(paths, Path{job.name, to.name, ports})
			}
		}
		paths = append(paths, c.gainedByName(job)...)
		for name, ports := range world.group(func(addr netip.Addr) Ports { return c.gained(job, outsider(addr)) }) {
			paths = append(paths, Path{job.name, name, ports})
		}
		for name, ports := range world.group(func(addr netip.Addr) Ports { return c.gained(outsider(addr), job) }) {
			paths = append(paths, Path{name, job.name, ports})
		}
	}
	slices.SortFunc(paths, func(a, b Path) int { return cmp.Or(cmp.Compare(a.From, b.From), cmp.Compare(a.To, b.To)) })
	return paths
}

// comparison is two policies. other may be nil.
type comparison struct{ own, other *Policy }

// node is an endpoint under each policy of a comparison.
type node struct {
	name       string
	own, other Party
}

func (c comparison) nodeOf(e Endpoint) node {
	n := node{name: e.String(), own: c.own.Party(e)}
	if c.other != nil {
		n.other = c.other.Party(e)
	}
	return n
}

// outsider returns a machine outside, which no rule selects.
func outsider(addr netip.Addr) node {
	party := Party{Endpoint: Endpoint{Addr: addr}}
	return node{own: party, other: party}
}

// gained returns the ports that are open under the own policy and not under the other.
func (c comparison) gained(from, to node) Ports {
	ports := openPorts(from.own, to.own)
	if c.other != nil && len(ports) > 0 {
		return ports.without(openPorts(from.other, to.other))
	}
	return ports
}

// gainedByName returns the paths to the domains that a job's own rules list.
func (c comparison) gainedByName(job node) (paths []Path) {
	for _, domain := range job.own.Domains() {
		// A wildcard is matched by just those domains that have all of its names.
		server := Named(string(domain))
		if ports := c.gained(job, node{own: server, other: server}); len(ports) > 0 {
			paths = append(paths, Path{job.name, string(domain), ports})
		}
	}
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

// worldOf cuts the families' addresses wherever a CIDR of the policies begins or ends.
func worldOf(families []model.Family, policies ...*Policy) (w world) {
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
				w = append(w, netipx.IPRangeFrom(rest.From(), start.Prev()))
				rest = netipx.IPRangeFrom(start, rest.To())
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
			members[key] = append(members[key], r)
			ports[key] = open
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
	for _, rule := range p.AllRules() {
		for _, entry := range slices.Concat(rule.Entries[:]...) {
			for _, peer := range entry.Peers {
				visit(peer)
			}
		}
	}
}
