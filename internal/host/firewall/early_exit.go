package firewall

import (
	"net/netip"

	"nomad-bridge-cni/internal/model"
)

// earlyExits returns the rules that take a settled connection past the stage Guard, whose other rules
// have judged its first packets. So most packets meet one rule there.
func earlyExits(rules []Rule) (exits []Rule) {
	for _, family := range model.Families {
		conn, possible := maySkipGuard(rules, family)
		if possible {
			everyone := netip.PrefixFrom(family.Unspecified(), 0)
			exits = append(exits, Rule{Stage: Guard, Subnet: everyone, Purpose: "settled connections", Conn: conn, Action: Return})
		}
	}
	return exits
}

// maySkipGuard returns the connections of a family that no rule of the stage Guard is meant to end.
func maySkipGuard(rules []Rule, family model.Family) (conn Conn, possible bool) {
	conn = Settled
	for _, r := range rules {
		if r.Stage != Guard || model.FamilyOf(r.Subnet.Addr()) != family {
			continue
		}
		possible = true
		switch r.Purpose {
		case sealPurpose:
			return conn, false
		case notAllowedPurpose: // A client that is taken out of allowFrom loses its connections.
			conn = SettledDirect
		}
	}
	return conn, possible
}
