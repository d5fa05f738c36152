package model

import (
	"net/netip"
	"slices"
	"strings"
)

// StoredDomain is the networks that name one policy file, as the ledger stores them. One
// without networks asks that its rules be removed.
type StoredDomain struct {
	File string `json:"file"`
	// Text is the last content of File that was a valid policy.
	Text string `json:"-"`
	// Index is a line of text, made from Text, by which a container's sets are found.
	Index    string          `json:"-"`
	Networks []DomainNetwork `json:"networks"`
}

// DomainNetwork is a network's place in a domain. It holds for all of its containers.
type DomainNetwork struct {
	Name string `json:"name"`
	// FromRuntime means that the runtime's own copy of the conflist is known to name the
	// file. Nomad reads conflists only when it starts, so until then its calls may not.
	FromRuntime bool `json:"fromRuntime,omitempty"`
	// Unrecorded are the containers that ran without a record when the network joined.
	Unrecorded []Member `json:"unrecorded,omitempty"`
}

// Network returns the domain's network of that name, or nil.
func (d StoredDomain) Network(name string) *DomainNetwork {
	if i := slices.IndexFunc(d.Networks, func(n DomainNetwork) bool { return n.Name == name }); i >= 0 {
		return &d.Networks[i]
	}
	return nil
}

// Member is a container as policy sees it: the identity behind some addresses.
type Member struct {
	ContainerID string       `json:"-"`
	Network     string       `json:"-"`
	Job         Job          `json:"-"`
	Addrs       []netip.Addr `json:"addrs"`
	// Veths are the only ways in for packets from those addresses.
	Veths []VethPair `json:"plugs"`
	// Disputed means that other nodes may take it for another job, so it is closed to them.
	Disputed bool `json:"-"`
}

// VethPair is a veth pair between the host and a container.
type VethPair struct {
	// Veth names the host's end, and MAC is that of the container's.
	Veth string `json:"veth"`
	MAC  string `json:"mac"`
	// Bridge is empty for a point-to-point link.
	Bridge string `json:"bridge,omitempty"`
}

// Overlaps reports whether both have an address or a veth in common.
func (m Member) Overlaps(o Member) bool {
	return slices.ContainsFunc(m.Addrs, func(addr netip.Addr) bool { return slices.Contains(o.Addrs, addr) }) ||
		slices.ContainsFunc(m.Veths, func(p VethPair) bool { return slices.Contains(o.Veths, p) })
}

// Member returns the attachment as policy sees it.
func (a *Attachment) Member() Member {
	m := Member{ContainerID: a.ContainerID, Network: a.Network.Name, Job: a.Job, Addrs: a.Addrs()}
	for _, iface := range a.Interfaces {
		if len(iface.Veths) > 0 {
			m.Veths = append(m.Veths, VethPair{Veth: iface.Veths[0].Name, MAC: iface.MAC, Bridge: iface.Veths[0].Bridge})
		}
	}
	return m
}

// Identified reports whether the runtime has said which job this is.
func (j Job) Identified() bool { return j.Namespace != "" && j.ID != "" }

// Parent returns the job that launched a periodic or dispatched one, if this is one.
func (j Job) Parent() (parent Job, ok bool) {
	cut := max(strings.LastIndex(j.ID, "/periodic-"), strings.LastIndex(j.ID, "/dispatch-"))
	if cut > 0 {
		j.ID = j.ID[:cut]
	}
	return j, cut > 0
}

// Root returns the job as its author submitted it, whichever launch or allocation this is.
func (j Job) Root() Job {
	for more := true; more; {
		j, more = j.Parent()
	}
	j.Alloc = ""
	return j
}

// Domain is what the firewall should hold for one domain: its policy, and to whom that applies.
type Domain struct {
	File, Text, Index string
	// Families is empty if the domain has no networks left, and its rules must go.
	Families []Family
	// Bridges hold the domain's containers and nothing else.
	Bridges  []string
	Gateways []netip.Addr
	// Subnets hold the containers' addresses. Those in PTP are on no bridge.
	Subnets, PTP []netip.Prefix
	Members      []Member
	Remote       []RemoteNetwork
}

// Running returns the job of every container, on this node and on the others.
func (s Domain) Running() (jobs []Job) {
	for _, m := range s.Members {
		jobs = append(jobs, m.Job)
	}
	for _, cluster := range s.Remote {
		for _, c := range cluster.Containers {
			jobs = append(jobs, c.Job)
		}
	}
	return jobs
}

// Covers reports whether addr is one that a container of the domain may have.
func (s Domain) Covers(addr netip.Addr) bool {
	return slices.ContainsFunc(s.Subnets, func(subnet netip.Prefix) bool { return subnet.Contains(addr) })
}
