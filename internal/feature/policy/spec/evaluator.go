package spec

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// Evaluator is a policy together with who has which address.
type Evaluator struct {
	*Policy
	Realm

	members map[netip.Addr]*Member
	remote  map[netip.Addr]model.Job
	nodes   map[netip.Addr][]model.RemoteNode
	// parties, ports and lookups are filled as they are asked for.
	parties map[model.Job]Party
	ports   map[netip.Addr]map[Port]netip.AddrPort
	lookups map[*Member]map[netip.Addr][]Lookup
	host    []netip.Addr
}

// In applies the policy to a realm. host lists the host's own addresses.
func (p *Policy) In(realm Realm, host []netip.Addr) *Evaluator {
	d := &Evaluator{
		Policy:  p,
		Realm:   realm,
		members: map[netip.Addr]*Member{},
		remote:  map[netip.Addr]model.Job{},
		nodes:   map[netip.Addr][]model.RemoteNode{},
		parties: map[model.Job]Party{},
		ports:   map[netip.Addr]map[Port]netip.AddrPort{},
		lookups: map[*Member]map[netip.Addr][]Lookup{},
		host:    slices.Concat(host, realm.Gateways),
	}
	for i := range realm.Members {
		for _, addr := range realm.Members[i].Addrs {
			d.members[addr] = &realm.Members[i]
		}
	}
	for _, network := range realm.Remote {
		for _, node := range network.Nodes {
			d.addNode(node)
		}
		for _, c := range network.Containers {
			for _, addr := range c.Addrs {
				d.remote[addr] = c.Job
			}
		}
	}
	return d
}

// Member returns the container that has an address, or nil.
func (d *Evaluator) Member(addr netip.Addr) *Member { return d.members[addr] }

// Jobs returns the identity of each container on any node, with every periodic or dispatched
// launch counted as its job, unless a selector of this policy or of the others tells them apart.
func (d *Evaluator) Jobs(others ...*Policy) (jobs []model.Job) {
	selectors := indexOf(append(others, d.Policy)...)
	for _, launch := range d.Running() {
		job := launch.Root()
		// Whatever matches a job matches its launches too.
		if job.ID != launch.ID && len(selectors.matching(launch)) > len(selectors.matching(job)) {
			job = launch
		}
		jobs = append(jobs, job)
	}
	return jobs
}

// At returns whoever has an address.
func (d *Evaluator) At(addr netip.Addr) Party {
	m := d.members[addr]
	switch {
	case m != nil:
		return d.partyOf(m.Job)
	case addr.IsLoopback() || slices.Contains(d.host, addr):
		return Party{Endpoint: Endpoint{Kind: Host}}
	case d.nodes[addr] != nil:
		return d.nodeAt(addr)
	case d.isRemote(addr):
		return d.remoteAt(addr)
	}
	return Party{Endpoint: Endpoint{Addr: addr}}
}

func (d *Evaluator) partyOf(job model.Job) Party {
	if _, known := d.parties[job]; !known {
		d.parties[job] = d.Party(Endpoint{Kind: Container, Job: job})
	}
	return d.parties[job]
}

// Vacant reports whether addr is one for a container, and no known one has it. Nothing
// but the host gets through to such an address, or from it.
func (d *Evaluator) Vacant(addr netip.Addr) bool { return d.Covers(addr) && d.At(addr).Kind == Outside }

// age tells a connection that is open from one that is yet to be opened.
type age int

const (
	established age = iota
	unopened
)

// Judge decides an open connection by its real ends, after any DNAT.
func (d *Evaluator) Judge(from, to netip.Addr, port Port) Verdict {
	return d.judge(from, to, port, established)
}

func (d *Evaluator) judge(from, to netip.Addr, port Port, age age) Verdict {
	if m := d.members[from]; m != nil && m == d.members[to] {
		return Verdict{{Direction: Egress, Reason: Itself}, {Direction: Ingress, Reason: Itself}}
	}
	verdict := Judge(d.clientAt(from, to), d.serverAt(from, to, age), port)
	if !verdict[0].Given() && d.IsResolver(to, port) {
		verdict[0] = Consent{Direction: Egress, Reason: ToResolver}
	}
	if d.leavesItsNetwork(from, to) {
		verdict[0] = Consent{Direction: Egress, Reason: OtherNetwork}
	}
	return verdict
}
