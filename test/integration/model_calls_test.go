package integration

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/oracle"
)

// slot is a place for one container at a time.
type slot struct {
	network *modelNetwork
	index   int
	c       *lab.Container
	// identity is the job that c belongs to.
	identity oracle.End
	// attached is the round of the latest successful ADD, or 0.
	attached int
	// generation counts the IDs used up. An ID is abandoned to lose its DEL.
	generation int
	// options are those that the container must have, while it is attached.
	options oneOf[options]
}

// ownPort is the host port that no other slot asks for.
func (s *slot) ownPort() int { return firstOwnPort + s.index }

// fill gives an empty slot a container.
func (m *model) fill(s *slot) {
	if s.c != nil {
		return
	}
	ports := []int{s.ownPort()}
	// Stock plugins, which serve this network during a switch, leave a port with its oldest owner.
	if s.network.kind != dropInNetwork {
		ports = append(ports, firstSharedPort+m.random.IntN(sharedPorts))
	}
	s.c = m.h.Container(fmt.Sprintf("c%d-%d", s.index, s.generation), ports...)
	s.identity = oracle.RandomContainer(m.random)
	s.c.Args = s.identity.Args()
}

// operation picks what happens to a slot in this round.
func (m *model) operation(s *slot) func() error {
	m.fill(s)
	roll := m.random.IntN(100)
	delay, family, retry := time.Duration(m.random.IntN(120_000))*time.Microsecond, m.random.IntN(2) == 0, m.random.IntN(2) == 0
	if s.network.builtin {
		delay /= 3 // its calls are over sooner
		m.count("builtin")
	}
	killed := func(command string) func() error {
		return func() error {
			m.count("killed " + command)
			if command == "ADD" {
				m.mayApply(s.network)
			}
			// The next ADD finds the attachment whole, or makes it anew.
			s.options.add(s.network.options)
			if err := killAfter(s.network.interfaceCall(command, s.c).Cmd(), delay, family); err != nil || retry {
				return errors.Join(err, m.add(s))
			}
			return m.del(s)
		}
	}
	switch {
	case roll < 12:
		return killed("ADD")
	case s.attached == 0 && roll < 27:
		return func() error { return m.failedAdd(s) }
	case s.attached == 0 && roll < 94, roll < 27:
		return func() error { return m.add(s) }
	case s.attached == 0, roll < 50:
		return func() error { return m.del(s) }
	case roll < 62:
		return killed("DEL")
	case roll < 82:
		return func() error { m.count("CHECK"); return s.network.TryCheck(s.c) }
	}
	m.died = true
	return func() error {
		m.count("namespace death")
		s.c.Die()
		if s.c, s.attached = nil, 0; !retry {
			s.generation++
		}
		return nil
	}
}

// call tolerates a failure only while the firewall is being flushed under it, and
// then allows the three tries that Nomad gives an ADD.
func (m *model) call(name string, f func() error) error {
	m.count(name)
	err := f()
	for range 2 {
		if err != nil && m.damaged {
			m.count("retry during damage")
			err = f()
		}
	}
	return err
}

func (m *model) add(s *slot) error {
	switch {
	case s.attached == 0:
		s.options = oneOf[options]{s.network.options}
	case m.damaged: // the ADD may find the attachment broken, and make it anew
		s.options.add(s.network.options)
	}
	s.attached = m.round
	m.apply(s.network)
	return m.call("ADD", func() error { return s.network.TryAdd(s.c) })
}

func (m *model) del(s *slot) error {
	s.attached = 0
	return m.call("DEL", func() error { return s.network.TryDel(s.c) })
}

// failingIPAMDir holds a host-local that has no address for the model's containers.
const failingIPAMDir = "/run/lab/failing"

func writeFailingIPAM(h *lab.Host) {
	h.Write(failingIPAMDir+"/host-local", `#!/bin/sh
		case $CNI_COMMAND-$CNI_CONTAINERID in ADD-c[0-9]*) echo '{"code": 999, "msg": "injected"}'; exit 1; esac
		exec `+lab.StockDir()+"/host-local\n", 0o755)
}

// failedAdd sends an ADD whose delegate fails. It must change nobody's access.
func (m *model) failedAdd(s *slot) error {
	m.count("failed ADD")
	call := s.network.interfaceCall("ADD", s.c)
	cause := "injected"
	if s.network.builtin && s.network.gateway != "" { // this fails at the same point
		cause = "or the gateway"
		call.Setenv("CNI_ARGS", "IP="+s.network.gateway)
	}
	_, err := call.Setenv("CNI_PATH", failingIPAMDir+":"+call.Env["CNI_PATH"]).Run()
	if err == nil || !m.damaged && !strings.Contains(err.Error(), cause) {
		return errors.Join(fmt.Errorf("the ADD of %s did not report its delegate's failure", s.c.ID), err)
	}
	return nil
}

// apply notes a successful ADD or init. Configurations change only between
// rounds, so the order of a round's calls makes no difference.
func (m *model) apply(n *modelNetwork) {
	m.mu.Lock()
	defer m.mu.Unlock()
	n.inForce = oneOf[access]{n.access}
}

// mayApply notes a call that may have got as far as a successful ADD does.
func (m *model) mayApply(n *modelNetwork) {
	m.mu.Lock()
	defer m.mu.Unlock()
	n.inForce.add(n.access)
}

// command runs an operator command that must succeed.
func (m *model) command(args ...string) error {
	name := args[0]
	return m.call(name, func() error {
		if out := tryOperate(m.h, args...); out.status != 0 {
			return fmt.Errorf("%s: exit status %d:\n%s%s", name, out.status, out.stdout, out.stderr)
		}
		return nil
	})
}

func (m *model) init() error {
	for _, n := range m.networks {
		if n.kind != dropInNetwork {
			m.apply(n)
		}
	}
	return m.command("init")
}

// damage picks something to destroy in the middle of a round.
func (m *model) damage() func() error {
	kind, delay := m.random.IntN(3), time.Duration(m.random.IntN(100))*time.Millisecond
	return func() error {
		time.Sleep(delay)
		m.count("damage")
		// A command may lose its own race, or find its target gone.
		_, _ = m.h.Try([]string{
			"nft flush ruleset; for t in filter nat mangle; do iptables -w -t $t -F; ip6tables -w -t $t -F; done",
			"iptables -w -t nat -F CNI-HOSTPORT-DNAT || nft flush map inet nomad_cni ports4",
			"ip link del br1",
		}[kind])
		return nil
	}
}

func (m *model) reboot() {
	m.count("reboot")
	if m.agent != nil {
		m.agent.Kill()
		defer m.startAgent()
	}
	var containers []*lab.Container
	for _, s := range m.slots {
		if s.c != nil {
			containers = append(containers, s.c)
		}
		s.c, s.attached = nil, 0
	}
	dieTogether(m.h, containers)
	reboot(m.h)
	m.h.Sh("ip link del nomad || :; rm -rf /run/cni")
}
