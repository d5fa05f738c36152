package integration

import (
	"fmt"
	"slices"

	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/oracle"
)

// drawPolicy writes a policy that limits containers only among themselves, so that the
// model's other probes can go on from and to the machines outside.
func (m *model) drawPolicy() {
	m.policy = oracle.RandomPolicy(m.random, 8)
	outside := []oracle.Peer{{CIDR: "0.0.0.0/0"}, {CIDR: "::/0"}}
	for i := range m.policy.Rules {
		r := &m.policy.Rules[i]
		if r.Ingress != nil {
			r.Ingress = append(r.Ingress, oracle.Entry{From: outside})
		}
		if r.Egress != nil {
			r.Egress = append(r.Egress, oracle.Entry{To: outside})
		}
	}
	m.h.WritePolicy(m.policy.String())
}

// resetPolicy writes the policy that a run starts and ends with, and has the kernel forget
// the flows that it has denied.
func (m *model) resetPolicy() {
	m.h.WritePolicy(`{"version": 1, "unidentified": "allow"}`)
	m.h.Sh(`for table in $(nft list tables inet | grep -o '` + policyTables + `.*'); do
		for set in flows_v4 flows_v6 portless_flows_v4 portless_flows_v6; do nft flush set inet $table denied_$set || :; done; done`)
}

// probePolicy tries each pair of containers on the bridge networks.
func (m *model) probePolicy(p *probes) {
	members := slices.DeleteFunc(m.live(), func(s *slot) bool { return s.network.kind != bridgeNetwork })
	for _, from := range members {
		for _, to := range members {
			published, certain := to.network.inForce.agree(func(a access) bool { return a.ingress == "published" && from.network != to.network })
			if from == to || !certain {
				continue
			}
			check := oracle.Check{
				From: from.c.Netns, Host: to.c.IP(), Port: lab.Port, Server: to.c.Name,
				Protocol: oracle.OneOf(m.random, lab.TCP, lab.UDP), Ends: fmt.Sprint(from.identity, to.identity),
			}
			if from.c.IP6() != "" && to.c.IP6() != "" && m.random.IntN(2) == 0 {
				check.Host = to.c.IP6()
			}
			check.Open = !published && m.policy.Allows(from.identity, to.identity, check.Protocol, lab.Port)
			p.add("the policy holds", check.Run)
		}
	}
}
