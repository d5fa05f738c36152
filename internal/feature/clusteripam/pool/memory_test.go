package pool

import (
	"context"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/nomadtest"
)

// memory is a Cluster with no faults.
type memory struct {
	*nomadtest.Memory
	states map[string]nomad.State
}

func newMemory() *memory { return &memory{nomadtest.NewMemory(), map[string]nomad.State{}} }

func (m *memory) State(_ context.Context, id string) (nomad.State, error) {
	m.Requests.Add(1)
	return m.states[id], nil
}

// notebook is a Journal in memory.
type notebook struct {
	live      map[Attachment]Claim
	withdrawn []Claim
	settled   []*Claim
}

func newNotebook() *notebook { return &notebook{live: map[Attachment]Claim{}} }

func (n *notebook) Live(a Attachment) (*Claim, error) {
	if claim, ok := n.live[a]; ok {
		return &claim, nil
	}
	return nil, nil
}

func (n *notebook) Save(claim *Claim) error {
	saved := *claim
	saved.Blocks = slices.Clone(claim.Blocks)
	n.live[claim.Holder.Attachment] = saved
	return nil
}

func (n *notebook) Withdraw(a Attachment) error {
	if claim, ok := n.live[a]; ok {
		n.withdrawn = append(n.withdrawn, claim)
		delete(n.live, a)
	}
	return nil
}

func (n *notebook) Withdrawn() (claims []*Claim, _ error) {
	for _, claim := range slices.Backward(n.withdrawn) {
		claims = append(claims, &claim)
	}
	return claims, nil
}

func (n *notebook) Forget(claim *Claim) error {
	n.settled = slices.Insert(n.settled, 0, claim)
	n.withdrawn = slices.DeleteFunc(n.withdrawn, func(c Claim) bool { return c.Holder.Claim == claim.Holder.Claim })
	return nil
}

func (n *notebook) Settled() ([]*Claim, error) { return slices.Clone(n.settled), nil }

func (n *notebook) AllLive() (claims []*Claim, _ error) {
	for _, claim := range n.live {
		claims = append(claims, &claim)
	}
	slices.SortFunc(claims, func(a, b *Claim) int { return strings.Compare(a.Holder.ContainerID, b.Holder.ContainerID) })
	return claims, nil
}

// segment is a LAN on which the test says who has what. In its zero value nobody answers, and every claim is in use.
type segment struct {
	// users returns the IDs of those that have an address.
	users func(netip.Addr) []string
	judge func(*Claim) liveness.Verdict
}

func (s segment) Ask(_ context.Context, addr netip.Addr) Answer {
	var who string
	if s.users != nil {
		who = strings.Join(s.users(addr), " and ")
	}
	return func() (string, error) { return who, nil }
}

func (s segment) Look(context.Context) Host { return s }

func (s segment) Judge(claim *Claim) liveness.Verdict {
	if s.judge == nil {
		return liveness.Alive
	}
	return s.judge(claim)
}

func newNode(cluster Cluster, journal Journal, seed uint64) Node {
	return Node{&Pool{Cluster: cluster, Network: "lan", Rand: rand.New(rand.NewPCG(seed, 0))}, journal, segment{}}
}

// span returns a set of one range, whose gateway is the subnet's first address.
func span(subnet, first, last string) Set {
	prefix := netip.MustParsePrefix(subnet)
	return Set{{Subnet: prefix, First: netip.MustParseAddr(first), Last: netip.MustParseAddr(last), Gateway: prefix.Addr().Next()}}
}

func request(id string, sets ...Set) Request {
	return Request{Lease: Lease{Holder: Holder{Attachment: Attachment{id, "eth0"}, Job: "default/job"}}, Sets: sets}
}
