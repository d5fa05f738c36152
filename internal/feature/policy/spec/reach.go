package spec

import (
	"iter"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/model"
)

// Path is some ports on the way from one group of endpoints to another.
type Path struct {
	From  string `json:"from"`
	To    string `json:"to"`
	Ports Ports  `json:"ports"`
}

// Paths yields who may connect to whom among the jobs, the host, the outside and the domains, in the
// order of their names. It leaves out the host as a client, which may always connect in.
//
// An open policy has a path for every pair of jobs, so they are not kept in memory.
func (p *Policy) Paths(jobs []model.Job, families []model.Family) iter.Seq[Path] {
	return newComparison(p, nil, jobs, families).paths
}

// Gains returns the Paths that p has and other lacks.
func (p *Policy) Gains(other *Policy, jobs []model.Job, families []model.Family) []Path {
	return slices.Collect(newComparison(p, other, jobs, families).paths)
}

// reach is what the jobs of one class gain as clients.
type reach struct {
	classes []classPorts
	// others has the ports of every other server, by its name.
	others map[string]Ports
}

type classPorts struct {
	*class
	ports Ports
}

func (c *comparison) paths(yield func(Path) bool) {
	byName := map[string][]*reach{}
	fromOutside := map[string]*reach{}
	for _, class := range c.classes {
		asClient := c.reachOf(class)
		for _, name := range class.names {
			byName[name] = append(byName[name], asClient)
		}
		for name, ports := range c.gainedFromOutside(class) {
			if fromOutside[name] == nil {
				fromOutside[name] = &reach{}
				byName[name] = append(byName[name], fromOutside[name])
			}
			fromOutside[name].classes = append(fromOutside[name].classes, classPorts{class, ports})
		}
	}

	var paths []Path
	for _, from := range slices.Sorted(maps.Keys(byName)) {
		paths = paths[:0]
		for _, r := range byName[from] {
			paths = r.appendPaths(paths, from)
		}
		slices.SortFunc(paths, func(a, b Path) int { return strings.Compare(a.To, b.To) })
		for _, path := range paths {
			if !yield(path) {
				return
			}
		}
	}
}

func (r *reach) appendPaths(paths []Path, from string) []Path {
	for _, server := range r.classes {
		for _, name := range server.names {
			paths = append(paths, Path{from, name, server.ports})
		}
	}
	for name, ports := range r.others {
		paths = append(paths, Path{from, name, ports})
	}
	return paths
}

func (c *comparison) reachOf(client *class) *reach {
	r := &reach{}
	for _, server := range c.possibleServers(client) {
		if client.unchanged[Egress] && server.unchanged[Ingress] {
			continue
		}
		if ports := c.gained(client.node, server.node); len(ports) > 0 {
			r.classes = append(r.classes, classPorts{server, ports})
		}
	}
	if client.unchanged[Egress] {
		return r
	}

	outside := worldOf(c.families, Egress, client.own, client.other)
	r.others = outside.group(func(addr netip.Addr) Ports {
		return c.gained(client.node, machine(Party{Endpoint: Endpoint{Addr: addr}}))
	})
	add := func(name string, server Party) {
		if ports := c.gained(client.node, machine(server)); len(ports) > 0 {
			r.others[name] = ports
		}
	}
	host := Party{Endpoint: Endpoint{Kind: Host}}
	add(host.String(), host)
	for _, domain := range client.own.Domains() {
		// A wildcard is matched by just those domains that have all of its names.
		add(string(domain), Named(string(domain)))
	}
	return r
}

// gainedFromOutside returns the ports that a class opens, by the name of each part of the outside.
func (c *comparison) gainedFromOutside(server *class) map[string]Ports {
	if server.unchanged[Ingress] {
		return nil
	}
	outside := worldOf(c.families, Ingress, server.own, server.other)
	return outside.group(func(addr netip.Addr) Ports {
		return c.gained(machine(Party{Endpoint: Endpoint{Addr: addr}}), server.node)
	})
}

// machine returns the node of a party that no rule selects.
func machine(p Party) node { return node{own: p, other: p} }

// gained returns the ports that are open under the own policy and not under the other.
func (c *comparison) gained(from, to node) Ports {
	ports := openPorts(from.own, to.own)
	if c.other != nil && len(ports) > 0 {
		return ports.without(openPorts(from.other, to.other))
	}
	return ports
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
