package integration

import (
	"fmt"
	"slices"

	"nomad-bridge-cni/test/lab"
)

// drawPolicy writes a policy that limits containers only among themselves, so that the
// model's other probes can go on from and to the machines outside.
func (m *model) drawPolicy() {
	m.policy = randomPolicy(m.random, 8)
	outside := []oraclePeer{{CIDR: "0.0.0.0/0"}, {CIDR: "::/0"}}
	for i := range m.policy.Rules {
		r := &m.policy.Rules[i]
		if r.Ingress != nil {
			r.Ingress = append(r.Ingress, oracleEntry{From: outside})
		}
		if r.Egress != nil {
			r.Egress = append(r.Egress, oracleEntry{To: outside})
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
			published, certain := to.network.inForce.agree(func(a access) bool { return a.published && from.network != to.network })
			if from == to || !certain {
				continue
			}
			check := oracleCheck{
				from: from.c.Netns, host: to.c.IP(), port: lab.Port, server: to.c.Name,
				protocol: oneAtRandom(m.random, lab.TCP, lab.UDP), ends: fmt.Sprint(from.identity, to.identity),
			}
			if from.c.IP6() != "" && to.c.IP6() != "" && m.random.IntN(2) == 0 {
				check.host = to.c.IP6()
			}
			check.open = !published && m.policy.allows(from.identity, to.identity, check.protocol, lab.Port)
			p.add("the policy holds", check.run)
		}
	}
}
