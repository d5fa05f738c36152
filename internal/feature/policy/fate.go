package policy

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/linux/conntrack"
)

// fate is what becomes of a tracked connection.
type fate int

const (
	keep fate = iota
	// forget deletes its entry, so that its next packet is judged as a new connection's.
	forget
	// stop marks it, so that the tables pass no more of its packets, whichever end sends them.
	stop
	// resume takes that mark away again.
	resume
)

// judge decides on connections by the ledger as it was at one moment.
type judge struct {
	evaluators []*spec.Evaluator
	// dropAll are the addresses none of whose connections may stay.
	dropAll map[netip.Addr]bool
	// masters has the connections that a helper, such as that for FTP, has expected others for.
	masters map[conntrack.Master]conntrack.Connection
}

// fateOf decides on one connection. Every realm that is enforced must allow it.
func (j *judge) fateOf(c conntrack.Connection) fate {
	if either(c, func(addr netip.Addr) bool { return j.dropAll[addr] }) {
		return forget
	}

	stopped := c.Mark == tables.EndedMark
	forbidden := false
	for _, e := range j.evaluators {
		if e.Audit {
			continue
		}
		if hasClosedEnd(e, c) {
			return forget
		}
		// A connection may have been stopped because it is with a node that now looks like any machine.
		staysStopped := stopped && e.NodesUnknown()
		forbidden = forbidden || staysStopped || !allows(e, j.decisive(c))
	}

	switch {
	case forbidden && !stopped:
		return stop
	case stopped && !forbidden:
		return resume
	}
	return keep
}

// hasClosedEnd reports whether one end of a connection is a container's address that no known container has.
//
// The tables let no new connection come from such an address or go to it. So a deleted entry cannot come
// back in either direction, and needs no mark. A marked one would stand in the way of the address's next holder.
func hasClosedEnd(e *spec.Evaluator, c conntrack.Connection) bool {
	unlisted := func(addr netip.Addr) bool { return e.At(addr).Kind == spec.Unknown }
	// Between this host itself and an address that another node has not listed, the tables judge nothing.
	joinsOursToUnlisted := either(c, e.Covers) && either(c, unlisted)
	return joinsOursToUnlisted || either(c, e.Vacant)
}

// decisive returns the connection that decides on c. A data connection is allowed for as long as the
// one that has announced it, whatever its own port and direction.
func (j *judge) decisive(c conntrack.Connection) conntrack.Connection {
	if !c.Master.IsValid() {
		return c
	}
	if master, tracked := j.masters[c.Master]; tracked {
		return master
	}

	// The master has been closed. Its server is the end of c that is not its client.
	client, server := ends(c)
	if server == c.Master.Src.Addr() {
		server = client
	}
	reply := conntrack.Tuple{Src: netip.AddrPortFrom(server, c.Master.Dst.Port()), Dst: c.Master.Src}
	return conntrack.Connection{Protocol: c.Master.Protocol, Original: c.Master.Tuple, Reply: reply}
}

// allows reports whether a realm's policy lets a connection go on.
func allows(e *spec.Evaluator, c conntrack.Connection) bool {
	client, server := ends(c)
	port := spec.PortOf(spec.Protocol(c.Protocol), c.Reply.Src.Port())
	if container, containerPort, mapped := e.Follow(server, port); mapped {
		return allowsThroughNode(e, c, container, containerPort)
	}
	if !either(c, e.Covers) || e.Judge(client, server, port).Allowed() {
		return true
	}

	// Before the policy came, another node's containers came to a mapped port with that node's address.
	// Only that node knows whose connection such an old one is, so it is left to end it.
	mayBeContainers := c.Redirected() && !tables.FromNodeItself.Among(c.Labels)
	mayBeAllowed := func(container netip.Addr) bool { return e.Judge(container, server, port).Allowed() }
	return mayBeContainers && slices.ContainsFunc(e.ContainersBehind(client), mayBeAllowed)
}

// allowsThroughNode judges a connection that goes untranslated to another node's mapped port: one of
// the host's, or one that a container began before the policy came.
func allowsThroughNode(e *spec.Evaluator, c conntrack.Connection, container netip.Addr, port spec.Port) bool {
	client := c.Original.Src.Addr()
	if e.Member(client) != nil {
		return e.Judge(client, container, port).Allowed()
	}
	seenAs := spec.Party{Endpoint: spec.Endpoint{Kind: spec.OtherHost, Addr: c.Reply.Dst.Addr()}}
	return spec.Judge(seenAs, e.At(container), port).Allowed()
}
