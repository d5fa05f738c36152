package integration

import (
	"errors"
	"fmt"
	"net"
	"slices"

	"nomad-bridge-cni/test/lab"
)

// probes are checks with real packets, by what each is there to show.
type probes []struct {
	claim string
	run   func() error
}

func (p *probes) add(claim string, run func() error) {
	*p = append(*p, probes{{claim, run}}...)
}

// expect adds a probe for a path that must lead to server if open, and else nowhere.
func (p *probes) expect(open bool, claim string, from *lab.Netns, host string, port int, server string) {
	if open {
		p.add(claim+" is open", func() error { return from.Reach(host, port, server) })
	} else {
		p.add(claim+" is closed", func() error { return from.Miss(host, port) })
	}
}

// verify tests what must answer, what must stay closed, and that repair has nothing to do.
func (m *model) verify() {
	live := m.live()
	var containers []*lab.Container
	var all probes
	for _, s := range live {
		containers = append(containers, s.c)
		m.probeIngress(&all, s)
		m.probeOptions(&all, s)
	}
	distinct(m.h, containers)
	for port := range sharedPorts {
		m.probePort(&all, firstSharedPort+port)
	}
	for _, s := range m.slots {
		m.probePort(&all, s.ownPort())
	}
	m.probeLoopback(&all)
	m.probePolicy(&all)
	all.add("repair has nothing to do", func() error { return inOrder(m.h) })
	// All at once, since a closed path takes a timeout to show.
	together(m.h, len(all), func(i int) error {
		m.count("probes")
		if err := all[i].run(); err != nil {
			return fmt.Errorf("want that %s: %w", all[i].claim, err)
		}
		return nil
	})
}

// probePort tests that a host port leads to its newest owner, for those whom the
// owner's network allows, and nowhere if it has no owner.
func (m *model) probePort(p *probes, port int) {
	var newest []*slot
	for _, s := range m.live() {
		switch {
		case !slices.ContainsFunc(s.c.Mappings, func(mapping lab.Mapping) bool { return mapping.HostPort == port }):
		case len(newest) == 0 || s.attached > newest[0].attached:
			newest = []*slot{s}
		case s.attached == newest[0].attached:
			newest = append(newest, s)
		}
	}
	if len(newest) == 0 {
		p.expect(false, "a port with no owner", m.h.LAN, lab.HostV4, port, "")
		p.expect(false, "a port with no owner", m.h.Netns, lab.HostV4, port, "")
		return
	}
	// ADDs of one round may have finished in any order. The host may always ask who won.
	answer, err := m.h.Ask(lab.UDP, lab.HostV4, port)
	winner := slices.IndexFunc(newest, func(s *slot) bool { return s.c.Name == answer.Server })
	if winner < 0 {
		m.h.T.Errorf("port %d: answered by %q (%v), want a container added in round %d", port, answer.Server, err, newest[0].attached)
		return
	}
	owner, hosts := newest[winner], []string{lab.HostV4}
	if port == owner.ownPort() && owner.c.IP6() != "" {
		hosts = append(hosts, lab.HostV6)
	}
	for _, client := range []*lab.Netns{m.h.LAN, m.h.Far} {
		allowed, certain := owner.network.inForce.agree(func(a access) bool { return a.allowFrom == "" || a.allowFrom == client.Name })
		for _, host := range hosts {
			if certain {
				p.expect(allowed, "by allowFrom, a port of "+owner.c.ID, client, host, port, owner.c.Name)
			}
		}
	}
}

// probeIngress tests a container's own addresses: from the host, the LAN and another bridge.
func (m *model) probeIngress(p *probes, s *slot) {
	published, certain := s.closedToRoutedHosts()
	for _, ip := range s.c.Result.IPs {
		p.expect(true, "for the host, "+s.c.ID, m.h.Netns, ip.Address.IP.String(), lab.Port, s.c.Name)
		if certain {
			p.expect(!published, "by ingress, "+s.c.ID, m.h.LAN, ip.Address.IP.String(), lab.Port, s.c.Name)
		}
	}
	live := m.live()
	stranger := slices.IndexFunc(live, func(other *slot) bool {
		onePolicy := other.network.kind == bridgeNetwork && s.network.kind == bridgeNetwork // probePolicy has those
		return other.network != s.network && other.network.kind != macvlanNetwork && !onePolicy
	})
	if certain && published && stranger >= 0 {
		p.expect(false, "by ingress, "+s.c.ID, live[stranger].c.Netns, s.c.IP(), lab.Port, "")
	}
}

// closedToRoutedHosts reports whether only a container's mapped ports answer, and whether that
// is certain. Without an ingress, its own masquerading decides.
func (s *slot) closedToRoutedHosts() (closed, certain bool) {
	var answers oneOf[bool]
	for _, a := range s.network.inForce {
		for _, o := range s.options {
			answers.add(a.ingress == "published" || (a.ingress == "" && o.ipMasq))
		}
	}
	return answers[0], len(answers) == 1
}

// probeOptions tests that a container has the options of the ADD that attached it.
func (m *model) probeOptions(p *probes, s *slot) {
	if snat, certain := s.options.agree(func(o options) bool { return o.snat }); certain {
		p.expect(snat, "by snat, a port of "+s.c.ID, m.h.Netns, localhost, s.ownPort(), s.c.Name)
	}
	p.add(s.c.ID+" keeps its ipMasq", func() error {
		answer, err := s.c.Ask(lab.UDP, lab.FarV4, lab.Port)
		masqueraded := answer.Client != answer.Source
		if err != nil || !slices.ContainsFunc(s.options, func(o options) bool { return o.ipMasq == masqueraded }) {
			return errors.Join(fmt.Errorf("got %+v, want one of %+v", answer, s.options), err)
		}
		return nil
	})
	p.add(s.c.ID+" keeps its mtu", func() error {
		return s.c.Do(func() error {
			link, err := net.InterfaceByName(s.c.IfName)
			if err == nil && !slices.ContainsFunc(s.options, func(o options) bool { return o.mtu == link.MTU }) {
				return fmt.Errorf("got %d, want one of %+v", link.MTU, s.options)
			}
			return err
		})
	})
}

// probeLoopback has a container of one of our bridges ask for the host's server on 127.0.0.0/8.
func (m *model) probeLoopback(p *probes) {
	const address = "127.0.0.9"
	bridged := slices.DeleteFunc(m.live(), func(s *slot) bool { return s.network.kind != bridgeNetwork })
	if len(bridged) == 0 {
		return
	}
	c := bridged[m.round%len(bridged)].c
	c.Sysctl("net/ipv4/conf/all/route_localnet", "1")
	c.Sh("ip route replace " + address + " via " + c.Result.IPs[0].Gateway.String() + " table local")
	p.expect(false, "the host's loopback", c.Netns, address, lab.Port, "")
}
