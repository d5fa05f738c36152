package spec

import (
	"cmp"
	"net/netip"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"nomad-bridge-cni/internal/model"
)

// Policy is a valid policy file. Its zero value allows everything.
type Policy struct {
	// Audit means that what is denied is counted and logged, and passes.
	Audit             bool
	IsolateNamespaces bool
	// AllowUnidentified means that a container with no job identity may be attached.
	AllowUnidentified bool
	// MayRunOutside selects the jobs that are not reported if they run on another network. It changes no verdict.
	MayRunOutside []Selector
	// Rules alone decide what passes. Audited has those whose own "mode" is "audit": see Trial.
	Rules, Audited []Rule
}

// Direction is a connection's way, as seen from a container.
type Direction int

// The directions.
const (
	Ingress Direction = iota
	Egress
)

// Directions lists both.
func Directions() [2]Direction { return [2]Direction{Ingress, Egress} }

// Opposite returns the way of the same connection, as seen from its other end.
func (d Direction) Opposite() Direction { return [...]Direction{Egress, Ingress}[d] }

func (d Direction) String() string { return [...]string{"ingress", "egress"}[d] }

// Rule limits the containers that it selects.
type Rule struct {
	// Name is empty if the file gives none.
	Name   string
	Offset Offset
	// End is the place just after the rule's text.
	End    Offset
	Select Selector
	// Entries is nil for a direction that the rule leaves alone.
	Entries [2][]Entry
	// saysEnforce means that the rule spells that mode out.
	saysEnforce bool
}

// Limits reports whether the rule has a list for the direction, even an empty one.
func (r *Rule) Limits(d Direction) bool { return r.Entries[d] != nil }

// Entry allows connections with some peers, to some ports.
type Entry struct {
	Offset Offset
	Peers  []Peer
	Ports  Ports
}

// Selector picks containers by their identity. An empty field matches anything.
type Selector struct{ Namespace, Job, Group string }

// Matches reports whether the selector picks the job's containers.
func (s Selector) Matches(job model.Job) bool {
	if !job.Identified() || !matches(s.Namespace, job.Namespace) || !matches(s.Group, job.Group) {
		return false
	}
	// A periodic or dispatched launch also counts as the job that launched it.
	for more := true; more; job, more = job.Parent() {
		if matches(s.Job, job.ID) {
			return true
		}
	}
	return false
}

func (s Selector) String() string {
	text := "namespace " + strconv.Quote(s.Namespace)
	if s.Job != "" {
		text += ", job " + strconv.Quote(s.Job)
	}
	if s.Group != "" {
		text += ", group " + strconv.Quote(s.Group)
	}
	return text
}

// IsPlainName reports whether a selector can have a name, and then matches no other.
func IsPlainName(name string) bool {
	special := func(c rune) bool { return c == '*' || !unicode.IsPrint(c) }
	fits := name != "" && len(name) <= maxName
	return fits && utf8.ValidString(name) && strings.TrimSpace(name) == name && !strings.ContainsFunc(name, special)
}

// matches takes * in pattern for any run of characters, and the rest as it stands.
func matches(pattern, name string) bool {
	first, rest, wild := strings.Cut(pattern, "*")
	if !wild {
		return pattern == "" || pattern == name
	}
	name, ok := strings.CutPrefix(name, first)
	for ok {
		var part string
		part, rest, wild = strings.Cut(rest, "*")
		if !wild {
			return strings.HasSuffix(name, part)
		}
		_, name, ok = strings.Cut(name, part)
	}
	return false
}

// EndpointKind is what stands at one end of a connection.
type EndpointKind int

// The kinds of endpoint.
const (
	// Outside is neither this host nor a container of the realm.
	Outside EndpointKind = iota
	Container
	Host
	// OtherHost is another node of a cluster network, at any of its addresses.
	OtherHost
	// Unknown is an address in such a node's subnet for which it has published no container.
	Unknown
)

// Endpoint is one end of a connection.
type Endpoint struct {
	Kind EndpointKind
	// Job is a container's identity, if it has one.
	Job model.Job
	// Addr matters only for Outside, OtherHost and Unknown.
	Addr netip.Addr
	// PortsUnknown means that any port of this OtherHost may lead to a container.
	PortsUnknown bool
}

func (e Endpoint) String() string {
	switch {
	case e.Kind == Host:
		return "host"
	case e.Kind == Outside:
		return e.Addr.String()
	case e.Kind == OtherHost:
		return "another node's host"
	case e.Kind == Unknown:
		return "unknown"
	case !e.Job.Identified():
		return "unidentified"
	}
	return strings.TrimSuffix(e.Job.Namespace+"/"+cmp.Or(e.Job.ID, "(unnamed)")+"/"+e.Job.Group, "/")
}
