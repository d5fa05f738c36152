package spec

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// Realm is a policy and those to whom it applies: the networks that name one policy file.
type Realm struct {
	// Text is the policy, and Index the line by which the tables find a job's sets.
	File, Text, Index string
	// Families is empty if the realm has no networks left, and its tables must go.
	Families []model.Family
	// Bridges hold the realm's containers and nothing else.
	Bridges  []string
	Gateways []netip.Addr
	// Subnets hold the containers' addresses. Those in PTP are on no bridge.
	Subnets, PTP []netip.Prefix
	// Unmasqueraded is the traffic that leaves the Subnets with its own source address.
	Unmasqueraded []Traffic

	// Resolvers are the Gateways at which the agent answers for names. NotByName has the addresses that
	// no name opens, if there are any resolvers.
	Resolvers []netip.Addr
	NotByName []netip.Prefix
	// ServiceDomain and ServiceRanges hold the names and the addresses of the services.
	ServiceDomain string
	ServiceRanges []netip.Prefix
	// WithoutResolver names the networks whose new containers ask another nameserver.
	WithoutResolver []string

	// Members are the containers on this node, and Remote is what lies on the others.
	Members []Member
	Remote  []model.RemoteNetwork
}

// Traffic is the packets from one prefix to another.
type Traffic struct{ From, To netip.Prefix }

// Running returns the job of every container, on this node and on the others.
func (d Realm) Running() (jobs []model.Job) {
	for _, m := range d.Members {
		jobs = append(jobs, m.Job)
	}
	for _, remote := range d.Remote {
		for _, c := range remote.Containers {
			jobs = append(jobs, c.Job)
		}
	}
	return jobs
}

// Covers reports whether addr is one that a container of the realm may have on this node.
func (d Realm) Covers(addr netip.Addr) bool {
	return slices.ContainsFunc(d.Subnets, func(subnet netip.Prefix) bool { return subnet.Contains(addr) })
}

// Elsewhere returns the range in which addr is for another node, if there is one.
func (d Realm) Elsewhere(addr netip.Addr) (model.Span, bool) {
	for _, remote := range d.Remote {
		for _, r := range remote.Ranges {
			if r.Whole.Contains(addr) && !r.Own.Contains(addr) && !d.Covers(addr) {
				return r, true
			}
		}
	}
	return model.Span{}, false
}

// Member is a container as a policy sees it: the identity behind some addresses.
type Member struct {
	ContainerID string       `json:"-"`
	Network     string       `json:"-"`
	Job         model.Job    `json:"-"`
	Addrs       []netip.Addr `json:"addrs"`
	// Veths are the only ways in for packets from those addresses.
	Veths []VethPair `json:"plugs"`
	// Lookups are read only for a judgement that can depend on them.
	Lookups []Lookup `json:"lookups,omitempty"`
}

// VethPair connects a container to the host.
type VethPair struct {
	// Veth names the host's end, and MAC is that of the container's.
	Veth string `json:"veth"`
	MAC  string `json:"mac"`
	// Bridge is empty for a point-to-point link.
	Bridge string `json:"bridge,omitempty"`
}

// MemberOf returns an attachment as a policy sees it.
func MemberOf(rec *model.Attachment) Member {
	m := Member{ContainerID: rec.ContainerID, Network: rec.Network.Name, Job: rec.Job, Addrs: rec.Addrs()}
	for _, iface := range rec.Interfaces {
		if len(iface.Veths) > 0 {
			m.Veths = append(m.Veths, VethPair{Veth: iface.Veths[0].Name, MAC: iface.MAC, Bridge: iface.Veths[0].Bridge})
		}
	}
	return m
}

// Overlaps reports whether both have an address or a veth in common.
func (m Member) Overlaps(o Member) bool {
	return slices.ContainsFunc(m.Addrs, func(addr netip.Addr) bool { return slices.Contains(o.Addrs, addr) }) ||
		slices.ContainsFunc(m.Veths, func(veth VethPair) bool { return slices.Contains(o.Veths, veth) })
}
