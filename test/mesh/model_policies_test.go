package mesh

import (
	"fmt"
	"math"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"nomad-bridge-cni/pkg/lock"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/oracle"
	"nomad-bridge-cni/test/wire"
)

const mostRules = 6

// edition is a policy as it was put into the variable once. No two have the same text.
type edition struct {
	oracle.Policy
	name, text string
}

// noPolicy stands for a node that is under none. It has no rules, and so allows everything.
var noPolicy = &edition{name: "no policy"}

func (e *edition) String() string { return e.name }

// tenure is a policy that may be in force on a node for the messages before until.
type tenure struct {
	policy *edition
	until  wire.Number
}

// never is later than every message.
const never wire.Number = math.MaxUint64

func (m *model) latest() *edition { return m.editions[len(m.editions)-1] }

// wanted returns the policy that a node should come to have.
func (m *model) wanted(n *member) *edition {
	if n.underPolicy {
		return m.latest()
	}
	return noPolicy
}

// publish puts a policy into the variable.
func (m *model) publish(policy oracle.Policy) *edition {
	e := &edition{Policy: policy, name: strings.TrimSpace(fmt.Sprint("policy ", len(m.editions), " ", policy.Mode))}
	e.text = fmt.Sprintf("/* %s */ %s", e.name, policy)
	m.editions = append(m.editions, e)
	for _, n := range m.nodes {
		// A node that has not yet acted on being switched off still follows the variable.
		if n.underPolicy || !n.isSettledOn(noPolicy) {
			n.mayHave(e)
		}
	}
	m.put(policyVariable, map[string]string{"policy": e.text})
	return e
}

// expectSwitch notes what an edit of the node's conflist may bring into force. Until the agent
// has read the variable, that is whatever its policy file was left with.
func (m *model) expectSwitch(n *member) {
	n.mayHave(m.wanted(n))
	if n.underPolicy {
		m.expectPolicyFile(n)
		m.expectOldVariable()
	}
}

// expectOldConflist comes before an ADD. If the node has lost the record that its policy was
// switched off, a Nomad that still has the old conflist brings the policy back.
func (m *model) expectOldConflist(n *member) {
	mayHaveForgotten := !m.sound(n) && (m.suffers(recordsLost) || m.suffers(recordHurt))
	if mayHaveForgotten && !n.underPolicy && n.inNomad != n.onDisk {
		m.expectPolicyFile(n)
	}
}

func (m *model) expectPolicyFile(n *member) {
	text, err := os.ReadFile(n.Path(policyFile))
	m.Must(err)
	for _, e := range m.editions {
		if e.text == string(text) {
			n.mayHave(e)
		}
	}
}

// expectOldVariable notes which nodes may take the policy of a restored snapshot. Those are the
// ones that may not have had the latest, or that may lose what they knew. The others must ignore it.
func (m *model) expectOldVariable() {
	if !m.suffers(restored) {
		return
	}
	for _, n := range m.nodes {
		hasOwnTrouble := slices.ContainsFunc(m.ongoing, func(o *ongoing) bool { return o.node == n && !o.isEverywhere() })
		if hasOwnTrouble || !n.isSettledOn(m.wanted(n)) {
			n.mayHave(m.snapshot.policy)
		}
	}
}

func (n *member) mayHave(e *edition) {
	if current := (tenure{e, never}); !slices.Contains(n.tenures, current) {
		n.tenures = append(n.tenures, current)
	}
}

// policiesSince returns those that may have been in force at any time since a message was sent.
func (n *member) policiesSince(sent wire.Number) (policies []*edition) {
	for _, t := range n.tenures {
		if sent < t.until {
			policies = append(policies, t.policy)
		}
	}
	return policies
}

func (n *member) isSettledOn(e *edition) bool {
	return !slices.ContainsFunc(n.tenures, func(t tenure) bool { return t.until == never && t.policy != e })
}

// awaitPolicies waits until each sound node has the policy that it should. From then on no other counts there.
func (m *model) awaitPolicies() {
	for _, n := range m.nodes {
		wanted := m.wanted(n)
		if !m.sound(n) || n.isSettledOn(wanted) {
			continue
		}
		m.await(func() error { return m.hasTaken(n, wanted) })
		for i, t := range n.tenures {
			if t.policy != wanted {
				n.tenures[i].until = min(t.until, m.post.nextNumber())
			}
		}
	}
}

// hasTaken returns an error unless a policy is in force on a node, and the connections that it forbids
// have been ended. It goes by the files in docs/records.md, which the kernel agrees with while the
// host lock is free.
func (m *model) hasTaken(n *member, e *edition) error {
	held, err := lock.Acquire(m.T.Context(), n.Path(lab.HostLock))
	if err != nil {
		return err
	}
	defer held.Release()
	if n.storedPolicy() != e.text {
		return fmt.Errorf("%s has not come to have %s", n.Name, e)
	}
	if tasks, _ := os.ReadDir(n.Path(lab.StateDir + "/tasks")); len(tasks) > 0 {
		return fmt.Errorf("%s has unfinished work since it came to have %s", n.Name, e)
	}
	return nil
}

// storedPolicy returns the text of the policy that the node's network is under, or "".
func (n *member) storedPolicy() string {
	files, _ := filepath.Glob(n.Path(lab.StateDir + "/policies/*.policy"))
	for _, file := range files {
		data, _ := os.ReadFile(file)
		lines := strings.Split(string(data), "\n")
		if strings.Contains(lines[0], `"`+name+`"`) {
			return lines[len(lines)-1]
		}
	}
	return ""
}

// connection is what a policy judges: who really holds the two ends, and the server's own port.
type connection struct {
	client, server         *party
	clientAddr, serverAddr netip.Addr
	protocol               lab.Protocol
	port                   int
}

// reversed returns the connection that the server would open to a port of the client.
func (c connection) reversed(port int) connection {
	return connection{c.server, c.client, c.serverAddr, c.clientAddr, c.protocol, port}
}

// nodes returns those of its ends.
func (c connection) nodes() []*member {
	return slices.DeleteFunc([]*member{c.client.node, c.server.node}, func(n *member) bool { return n == nil })
}

// verdict is what the policies that may be in force say to a connection.
type verdict int

const (
	forbiddenByAll verdict = iota
	disputed
	allowedByAll
)

// verdictSince asks each policy that the nodes of its containers may have had since a message was sent.
func (c connection) verdictSince(sent wire.Number) verdict {
	var judges []*member
	for _, end := range []*party{c.client, c.server} {
		if end.isContainer() {
			judges = append(judges, end.node)
		}
	}
	return c.verdictOf(judges, sent)
}

func (c connection) verdictOf(judges []*member, sent wire.Number) verdict {
	from, to := c.client.seenBy(c.server, c.clientAddr), c.server.seenBy(c.client, c.serverAddr)
	var allowed, forbidden bool
	for _, n := range judges {
		for _, policy := range n.policiesSince(sent) {
			if c.client == c.server || policy.Allows(from, to, c.protocol, c.port) {
				allowed = true
			} else {
				forbidden = true
			}
		}
	}
	switch {
	case !forbidden:
		return allowedByAll
	case !allowed:
		return forbiddenByAll
	}
	return disputed
}

// seenBy returns what a party at one of its addresses is to the other end of a connection.
func (p *party) seenBy(other *party, addr netip.Addr) oracle.End {
	if p.isContainer() {
		return p.job
	}
	own := p.node == other.node
	return oracle.End{Host: p.isHost() && own, OtherHost: p.isHost() && !own, Addr: addr.String()}
}
