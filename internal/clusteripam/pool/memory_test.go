package pool

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"regexp"
	"slices"
	"strings"
)

// memory is a Cluster with Nomad's check-and-set and limits, and no faults.
type memory struct {
	// versions holds every version of each variable, oldest first.
	versions map[string][]Variable
	index    uint64
	states   map[string]State
	requests int
}

func newMemory() *memory {
	return &memory{versions: map[string][]Variable{}, states: map[string]State{}}
}

func (m *memory) latest(path string) Variable {
	if all := m.versions[path]; len(all) > 0 {
		return all[len(all)-1]
	}
	return Variable{}
}

func (m *memory) Read(_ context.Context, path string) (Variable, error) {
	m.requests++
	return m.latest(path), nil
}

var validPath = regexp.MustCompile(`^[a-zA-Z0-9_~/-]{1,128}$`)

func (m *memory) Write(_ context.Context, path string, v Variable) (uint64, error) {
	m.requests++
	size := 0
	for key, value := range v.Items {
		size += len(key) + len(value)
	}
	switch {
	case size > 64<<10 || !validPath.MatchString(path):
		return 0, fmt.Errorf("too large or misnamed: %d bytes at %q", size, path)
	case v.Index != m.latest(path).Index:
		return 0, ErrConflict
	}
	m.index++
	m.versions[path] = append(m.versions[path], Variable{v.Items, m.index})
	return m.index, nil
}

func (m *memory) List(_ context.Context, prefix string) (map[string]uint64, error) {
	m.requests++
	indexes := map[string]uint64{}
	for path := range m.versions {
		if strings.HasPrefix(path, prefix) {
			indexes[path] = m.latest(path).Index
		}
	}
	return indexes, nil
}

func (m *memory) State(_ context.Context, id string) (State, error) {
	m.requests++
	return m.states[id], nil
}

// notebook is a Journal in memory.
type notebook struct {
	live      map[Attachment]Claim
	withdrawn []Claim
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
	n.withdrawn = slices.DeleteFunc(n.withdrawn, func(c Claim) bool { return c.Holder.Claim == claim.Holder.Claim })
	return nil
}

func newNode(cluster Cluster, journal Journal, seed uint64) Node {
	return Node{&Pool{Cluster: cluster, Network: "lan", Rand: rand.New(rand.NewPCG(seed, 0))}, journal}
}

// span returns a set of one range, whose gateway is the subnet's first address.
func span(subnet, first, last string) Set {
	prefix := netip.MustParsePrefix(subnet)
	return Set{{Subnet: prefix, First: netip.MustParseAddr(first), Last: netip.MustParseAddr(last), Gateway: prefix.Addr().Next()}}
}

func request(id string, sets ...Set) Request {
	return Request{Lease: Lease{Holder: Holder{Attachment: Attachment{id, "eth0"}, Job: "default/job"}}, Sets: sets}
}
