package traffic

import (
	"net/netip"
	"slices"
	"strings"
	"time"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/model"
)

// Memory is for how long a flow is kept after its last connection. It spans two runs of a monthly job.
const Memory = 35 * 24 * time.Hour

// Kind is what stands at one end of a flow.
type Kind string

// The kinds.
const (
	// Job is the containers of one task group, or all those that have no identity.
	Job Kind = "job"
	// Host is the host of the container at the other end, and Resolver the agent's resolver there.
	Host     Kind = "host"
	Resolver Kind = "resolver"
	// Node is the host of another node of a cluster network.
	Node    Kind = "node"
	Outside Kind = "outside"
)

// End is the client or the server of a flow.
type End struct {
	Kind Kind `json:"kind"`
	// Job has no allocation. A periodic or dispatched launch counts as the job that launched it.
	Job model.Job `json:"job,omitzero"`
	// Prefix is the address of a Node or of a machine Outside. If there were many, it holds them all.
	Prefix netip.Prefix `json:"prefix,omitzero"`
	// Names has those by which the client knew a server outside, in order and with commas between them.
	Names string `json:"names,omitempty"`
}

// Domains returns the Names.
func (e End) Domains() []string {
	return strings.FieldsFunc(e.Names, func(c rune) bool { return c == ',' })
}

func (e End) String() string {
	switch {
	case e.Kind != Outside && e.Kind != Resolver:
		return e.endpoint().String()
	case e.Kind == Resolver:
		return string(Resolver)
	case e.Names != "":
		return e.Names
	case e.Prefix.IsSingleIP():
		return e.Prefix.Addr().String()
	}
	return e.Prefix.String()
}

// endpoint returns the end as a policy sees it, at the first of its addresses.
func (e End) endpoint() spec.Endpoint {
	switch e.Kind {
	case Job:
		return spec.Endpoint{Kind: spec.Container, Job: e.Job}
	case Host, Resolver:
		return spec.Endpoint{Kind: spec.Host}
	case Node:
		return spec.Endpoint{Kind: spec.OtherHost, Addr: e.Prefix.Addr()}
	default:
		return spec.Endpoint{Kind: spec.Outside, Addr: e.Prefix.Addr()}
	}
}

// Side tells apart the flows that two nodes have both counted.
type Side string

// The sides.
const (
	// Alone is for a flow that no other node counts.
	Alone Side = ""
	// Leaving is for one to another node's container, and Arriving for one from such a container.
	Leaving  Side = "leaving"
	Arriving Side = "arriving"
)

// Flow is the connections from one end to one port of another. The port is the server's own, after any mapping.
type Flow struct {
	// Network is that of the container on the node that has counted it. If both are there, it is the client's.
	Network string    `json:"network,omitempty"`
	Side    Side      `json:"side,omitempty"`
	From    End       `json:"from"`
	To      End       `json:"to"`
	Port    spec.Port `json:"port"`
	// Connections is 0 for a flow between nodes that was never counted, and is known only from the connection table.
	// That entry may be left from a former holder of the remote address, so it counts only if the other node reports it too.
	Connections uint64 `json:"connections"`
	// Last is when the latest of them began.
	Last time.Time `json:"last"`
}

// Touches reports whether either end is a job of a namespace.
func (f Flow) Touches(namespace string) bool {
	return f.From.Job.Namespace == namespace || f.To.Job.Namespace == namespace
}

// Record is the flows that one node has seen, or several have.
type Record struct {
	Flows []Flow `json:"flows"`
	// Began is when the counting did, on the node where it began last. It is zero if nothing has ever counted.
	Began time.Time `json:"began,omitzero"`
	// Overflowed is when a flow was last left out for lack of room. It is zero if none was.
	Overflowed time.Time `json:"overflowed,omitzero"`
}

// Where returns the record with only the flows that are chosen.
func (r Record) Where(chosen func(Flow) bool) Record {
	r.Flows = slices.DeleteFunc(slices.Clone(r.Flows), func(f Flow) bool { return !chosen(f) })
	return r
}

// OfOneNode returns the record without the flows that another node would have to confirm.
func (r Record) OfOneNode() Record { return r.Where(func(f Flow) bool { return f.Connections > 0 }) }

// Since returns the record without what last happened before a moment.
func (r Record) Since(start time.Time) Record {
	if r.Overflowed.Before(start) {
		r.Overflowed = time.Time{}
	}
	return r.Where(func(f Flow) bool { return !f.Last.Before(start) })
}

// Shorter returns the record with a quarter fewer flows, and false if it has none.
func (r Record) Shorter() (Record, bool) {
	return r.Limited(len(r.Flows)*3/4, time.Now()), len(r.Flows) > 0
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
