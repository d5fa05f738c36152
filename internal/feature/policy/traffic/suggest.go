package traffic

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/model"
)

// Request is what a policy is to be suggested for.
type Request struct {
	Flows []Flow
	// Namespace has the jobs to limit. It is empty for all.
	Namespace string
	// Audit gives each new rule the mode "audit".
	Audit bool
	// Running are the jobs that run now. They show which jobs have several task groups.
	Running []model.Job
	// InForce is the policy that the suggestion would replace, and Text its text. Its settings are kept.
	// With a Namespace, so are the rules that select any other.
	InForce *spec.Policy
	Text    string
}

// Suggestion is a policy that allows just some flows.
type Suggestion struct {
	Text string
	// Closed says of each flow that no rule can allow by itself which it is, and why.
	Closed []string
}

// Suggest writes one. It has a rule that closes every job, and one for each job that lists what was seen.
func Suggest(r Request) Suggestion {
	d := draft{Request: r, groups: map[model.Job]map[string]bool{}, rules: map[spec.Selector]*draftRule{}}
	for _, job := range r.Running {
		d.noteGroup(job.Root())
	}
	for _, f := range r.Flows {
		d.noteGroup(f.From.Job)
		d.noteGroup(f.To.Job)
	}
	for _, f := range r.Flows {
		d.add(f)
	}
	slices.Sort(d.closed)
	d.closed = slices.Compact(d.closed)
	return Suggestion{d.text(), d.closed}
}

// draft is a suggestion in the making.
type draft struct {
	Request
	// groups has the task groups of each job.
	groups map[model.Job]map[string]bool
	rules  map[spec.Selector]*draftRule
	closed []string
}

// draftRule has for each direction the ports of each peer. A peer is there as the text of its JSON.
type draftRule [2]map[string][]spec.Port

func wholeJob(job model.Job) model.Job { return model.Job{Namespace: job.Namespace, ID: job.ID} }

func (d *draft) noteGroup(job model.Job) {
	whole := wholeJob(job)
	if d.groups[whole] == nil {
		d.groups[whole] = map[string]bool{}
	}
	d.groups[whole][job.Group] = true
}

// selectorOf names a task group only if its job has several.
func (d *draft) selectorOf(job model.Job) spec.Selector {
	s := spec.Selector{Namespace: job.Namespace, Job: job.ID}
	if len(d.groups[wholeJob(job)]) > 1 {
		s.Group = job.Group
	}
	return s
}

// limits reports whether the suggestion closes an end.
func (d *draft) limits(e End) bool {
	return e.Kind == Job && e.Job.Identified() && (d.Namespace == "" || e.Job.Namespace == d.Namespace)
}

func (d *draft) add(f Flow) {
	alwaysAllowed := f.From.Kind == Host || f.To.Kind == Resolver
	if alwaysAllowed || (!d.limits(f.From) && !d.limits(f.To)) {
		return
	}
	if why := d.obstacle(f); why != "" {
		d.closed = append(d.closed, model.Printable(fmt.Sprintf("%s to %s, %s: %s", f.From, f.To, f.Port, why)))
		return
	}
	if d.limits(f.From) {
		d.allow(f.From.Job, spec.Egress, f.To, f.Port)
	}
	if d.limits(f.To) {
		d.allow(f.To.Job, spec.Ingress, f.From, f.Port)
	}
}

// obstacle says why no entry can allow a flow without allowing more, or returns "".
func (d *draft) obstacle(f Flow) string {
	if !slices.Contains(spec.PortProtocols(), f.Port.Protocol()) || f.Port.Number() == 0 {
		return `only an entry with no "ports" allows that, and it opens every port`
	}
	if addr := f.To.Prefix.Addr(); addr.IsMulticast() || addr == netip.AddrFrom4([4]byte{255, 255, 255, 255}) {
		return "a job whose egress is limited cannot send to many at once"
	}
	for _, e := range []End{f.From, f.To} {
		s := d.selectorOf(e.Job)
		switch {
		case e.Kind != Job:
		case !e.Job.Identified():
			return "no selector matches a container that has no identity"
		case !spec.IsPlainName(s.Namespace) || !spec.IsPlainName(s.Job) || (s.Group != "" && !spec.IsPlainName(s.Group)):
			return "no selector matches just that job's name"
		}
	}
	return ""
}

func (d *draft) allow(job model.Job, direction spec.Direction, peer End, port spec.Port) {
	s := d.selectorOf(job)
	if d.rules[s] == nil {
		d.rules[s] = &draftRule{{}, {}}
	}
	ports := d.rules[s][direction]
	for _, text := range d.peersFor(peer, direction) {
		ports[text] = append(ports[text], port)
	}
}

func (d *draft) peersFor(e End, direction spec.Direction) (peers []string) {
	switch e.Kind {
	case Job:
		return []string{selectorText(d.selectorOf(e.Job))}
	case Host, Node:
		return []string{`{"host": true}`}
	default:
	}
	for _, name := range e.Domains() {
		// A client may ask for any text, such as a wildcard.
		if domain, err := spec.ParseDomain(name); err == nil && !strings.Contains(name, "*") {
			peers = append(peers, `{"domain": `+quote(string(domain))+`}`)
		}
	}
	if len(peers) > 0 {
		return peers
	}
	return []string{cidrText(e.Prefix, direction)}
}

// cidrText keeps a job that has reached many machines on the internet away from the private networks.
func cidrText(prefix netip.Prefix, direction spec.Direction) string {
	var except []string
	for _, block := range parseBlocks() {
		if direction == spec.Egress && block != prefix && holds(prefix, block) {
			except = append(except, quote(block.String()))
		}
	}
	if len(except) == 0 {
		return `{"cidr": ` + quote(prefix.String()) + `}`
	}
	return `{"cidr": ` + quote(prefix.String()) + `, "except": [` + strings.Join(except, ", ") + `]}`
}
