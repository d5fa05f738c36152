package model

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// PeerContainers is what one peer has published: which job has which of its addresses.
type PeerContainers struct {
	Network string `json:"network"`
	// Node and Subnets are the peer's ID and subnets. The list counts only while a peer has both.
	Node       string            `json:"node"`
	Subnets    []netip.Prefix    `json:"subnets"`
	Containers []RemoteContainer `json:"containers"`
}

// IsOf reports whether the list is the node's.
func (p PeerContainers) IsOf(n Node) bool {
	return p.Node == n.ID && slices.Equal(p.Subnets, n.Subnets)
}

// Check fails if the peer speaks for an address that none of its containers can have.
func (p PeerContainers) Check() error {
	if len(p.Subnets) == 0 {
		return fmt.Errorf("node %q has no subnet", p.Node)
	}
	seen := map[netip.Addr]bool{}
	for _, c := range p.Containers {
		for _, addr := range c.Addrs {
			switch {
			case (Node{Subnets: p.Subnets}).Lacks(addr):
				return fmt.Errorf("node %q lists a container at %s, which is not a container's address in %v", p.Node, addr, p.Subnets)
			case seen[addr]:
				return fmt.Errorf("node %q lists %s twice", p.Node, addr)
			}
			seen[addr] = true
		}
	}
	return nil
}

// Lacks reports whether addr is none that a container of the node can have.
func (n Node) Lacks(addr netip.Addr) bool {
	return !slices.ContainsFunc(n.Subnets, func(s netip.Prefix) bool { return s.Contains(addr) && addr != GatewayOf(s) })
}

// Identity returns all that policy knows of a job, which is nothing unless it is Identified.
func (j Job) Identity() Job {
	if j.Alloc = ""; !j.Identified() {
		return Job{}
	}
	return j
}

// Publication is every identity that other nodes may have been told for this node's
// addresses. It has a line for each pair, and stays text because an ADD needs only one.
type Publication string

// AnyPublication stands for one that is lost, by which any address may be anyone's.
const AnyPublication Publication = "\n*"

// With returns the publication with the containers added.
func (p Publication) With(containers []RemoteContainer) Publication {
	lines := strings.Split(string(p), "\n")
	for _, c := range containers {
		for _, addr := range c.Addrs {
			lines = append(lines, addr.String()+" "+quoted(c.Job))
		}
	}
	slices.Sort(lines)
	return Publication(strings.Join(slices.Compact(lines), "\n"))
}

// Of returns the identities of an address, as text.
func (p Publication) Of(addr netip.Addr) (told []string) {
	if strings.HasPrefix(string(p), string(AnyPublication)) { // that line sorts first
		return []string{"*"}
	}
	start := "\n" + addr.String() + " "
	for _, rest, found := strings.Cut(string(p), start); found; _, rest, found = strings.Cut(rest, start) {
		line, _, _ := strings.Cut(rest, "\n")
		told = append(told, line)
	}
	return told
}

// Contradicts reports whether other nodes may take one of addrs for another job's.
func (p Publication) Contradicts(job Job, addrs []netip.Addr) bool {
	return slices.ContainsFunc(addrs, func(addr netip.Addr) bool {
		return slices.ContainsFunc(p.Of(addr), func(told string) bool { return told != quoted(job) })
	})
}

func quoted(job Job) string {
	job = job.Identity()
	return strconv.Quote(job.Namespace) + " " + strconv.Quote(job.ID) + " " + strconv.Quote(job.Group)
}

// RemoteNetwork is a cluster network within a policy domain.
type RemoteNetwork struct {
	Network string
	Ranges  []Span
	// Nodes are the peers' own addresses, and Containers what they have published.
	Nodes      []netip.Addr
	Containers []RemoteContainer
}

// Span is a cluster network's range, and this node's subnet of it. The others' are as large.
type Span struct{ Whole, Own netip.Prefix }

// Elsewhere returns the range in which addr is for another node, if there is one.
func (s Domain) Elsewhere(addr netip.Addr) (Span, bool) {
	for _, c := range s.Remote {
		for _, r := range c.Ranges {
			if r.Whole.Contains(addr) && !r.Own.Contains(addr) && !s.Covers(addr) {
				return r, true
			}
		}
	}
	return Span{}, false
}
