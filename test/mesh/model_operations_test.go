package mesh

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"

	"nomad-bridge-cni/test/oracle"
	"nomad-bridge-cni/test/site"
)

// operation is something that Nomad or the operator does, whether or not there is a fault.
type operation struct {
	name string
	// copies is how often it is in the deck.
	copies   int
	possible func(m *model) bool
	do       func(m *model)
}

func operationCards() (cards []operation) {
	always := func(*model) bool { return true }
	for _, op := range []operation{
		{"start a job", 4, (*model).hasRoom, (*model).startAnyJob},
		{"stop a job", 2, (*model).hasJobsToSpare, func(m *model) { m.stopAnyJob() }},
		{"replace a job", 4, (*model).hasJobsToSpare, (*model).replaceAnyJob},
		{"edit the policy", 5, (*model).serverIsUp, (*model).editPolicy},
		{"switch to audit", 1, (*model).canAudit, func(m *model) { m.setMode(oracle.Audit) }},
		{"switch to enforce", 2, (*model).canEnforce, func(m *model) { m.setMode(oracle.Enforce) }},
		{"switch the policy off", 1, always, (*model).switchOff},
		{"switch the policy on", 3, (*model).isOffSomewhere, (*model).switchOn},
		{"restart Nomad", 1, (*model).isSound, (*model).restartAnyNomad},
		{"save a snapshot", 1, (*model).isSound, (*model).saveSnapshot},
	} {
		cards = append(cards, slices.Repeat([]operation{op}, op.copies)...)
	}
	return cards
}

func (m *model) hasRoom() bool        { return len(m.containers) < 3*len(m.nodes) }
func (m *model) hasJobsToSpare() bool { return len(m.containers) > len(m.nodes) }
func (m *model) canAudit() bool       { return m.serverIsUp() && m.latest().Mode != oracle.Audit }
func (m *model) canEnforce() bool     { return m.serverIsUp() && m.latest().Mode == oracle.Audit }

func (m *model) isOffSomewhere() bool {
	return slices.ContainsFunc(m.nodes, func(n *member) bool { return !n.underPolicy })
}

func (m *model) startAnyJob() {
	withRoom := slices.DeleteFunc(slices.Clone(m.nodes), func(n *member) bool { return len(m.containersOn(n)) == mostPerNode })
	m.startJob(oracle.OneOf(m.random, withRoom...), nil)
}

func (m *model) stopAnyJob() *party {
	c := oracle.OneOf(m.random, m.containers...)
	m.note("%s stops", c)
	c.node.disturbed = true
	c.node.Del(c.node.inNomad, c.container)
	m.leave(c)
	return c
}

// replaceAnyJob gives one of a job's addresses and its host port to another at once.
func (m *model) replaceAnyJob() {
	old := m.stopAnyJob()
	m.startJob(old.node, old)
}

// startJob attaches a new container, which is the heir of old unless that is nil.
func (m *model) startJob(n *member, old *party) {
	var c *party
	if old == nil {
		c = m.newContainer(n, m.freeHostPort(n))
	} else {
		c = m.newContainer(n, old.hostPort)
		c.addrs = old.addrs
		asked := oracle.OneOf(m.random, old.addrs[0][:]...)
		c.container.Args = append(c.container.Args, [2]string{"IP", asked.String()})
	}
	m.note("%s starts", c)
	m.expectOldConflist(n)
	n.disturbed = true
	if err := m.add(c); err != nil {
		if m.sound(n) || !isPassing(err) {
			m.T.Fatalf("ADD of %s: %v", c, err)
		}
		m.note("its ADD fails: %.70s", err)
		m.counts["failed ADDs"]++
		m.leave(c)
		return
	}
	c.addrs = []addrs{parseAddrs(site.AddrsOf(c.container)...)}
	m.note("it has %v and port %d", c.addrs[0], c.hostPort)
	m.containers = append(m.containers, c)
}

// add sends the ADD. An agent may need a moment after a fault has ended, so the first ADD
// since then is repeated for as long as it asks for that.
func (m *model) add(c *party) error {
	n := c.node
	err := n.Call("ADD", n.inNomad, c.container)
	if !n.recovering || !m.sound(n) {
		return err
	}
	m.await(func() error {
		if codeOf(err) != codeRetry {
			return nil
		}
		asked := fmt.Errorf("ADD of %s: %w", c, err)
		err = n.Call("ADD", n.inNomad, c.container)
		return asked
	})
	n.recovering = false
	return err
}

// isPassing reports whether an ADD may fail so during a fault. A stock plugin has no code for a full disk.
func isPassing(err error) bool {
	code := codeOf(err)
	return code == codeRetry || code == types.ErrIOFailure || strings.Contains(err.Error(), "no space left on device")
}

func codeOf(err error) uint {
	if reported, ok := errors.AsType[*types.Error](err); ok {
		return reported.Code
	}
	return 0
}

func (m *model) freeHostPort(n *member) int {
	var free []int
	for port := firstHostPort; port < firstHostPort+mostPerNode; port++ {
		if !slices.ContainsFunc(m.containersOn(n), func(c *party) bool { return c.hostPort == port }) {
			free = append(free, port)
		}
	}
	return oracle.OneOf(m.random, free...)
}

func (m *model) editPolicy() {
	policy := oracle.RandomPolicy(m.random, mostRules)
	policy.Mode = m.latest().Mode
	m.note("%s", m.publish(policy))
}

func (m *model) setMode(mode string) {
	policy := m.latest().Policy
	policy.Mode = mode
	m.note("%s", m.publish(policy))
}

// switchOff takes the policy out of the conflist, on every node or on only some.
func (m *model) switchOff() {
	count := oracle.OneOf(m.random, 1, 2, len(m.nodes), len(m.nodes))
	for _, i := range m.random.Perm(len(m.nodes))[:count] {
		m.switchPolicy(m.nodes[i], false)
	}
}

// switchOn puts it back on every node.
func (m *model) switchOn() {
	for _, i := range m.random.Perm(len(m.nodes)) {
		m.switchPolicy(m.nodes[i], true)
	}
}

// switchPolicy is an edit and a reload. Nomad goes on sending the conflist that it has.
func (m *model) switchPolicy(n *member, on bool) {
	if n.underPolicy == on {
		return
	}
	m.note("on %s", n.Name)
	m.configure(n, on)
	m.expectSwitch(n)
	n.reload()
}

// reload does nothing to an agent that is down, which reads its configuration when it starts.
func (n *member) reload() {
	if !n.agentDown {
		n.ReloadAgent()
	}
}

// enforceEverywhere undoes audit mode and any switching off.
func (m *model) enforceEverywhere() {
	if m.isOffSomewhere() {
		m.step("switch the policy on", m.switchOn)
	}
	if m.canEnforce() {
		m.step("switch to enforce", func() { m.setMode(oracle.Enforce) })
	}
}

func (m *model) restartAnyNomad() {
	n := oracle.OneOf(m.random, m.nodes...)
	m.note("on %s", n.Name)
	m.restartNomad(n)
}

// restartNomad does what a client does when it starts: it reads the conflist, and checks each container.
func (m *model) restartNomad(n *member) {
	n.inNomad = n.onDisk
	for _, c := range m.containersOn(n) {
		if err := n.Call("CHECK", n.inNomad, c.container); err != nil {
			m.T.Fatalf("CHECK of %s: %v", c, err)
		}
	}
}
