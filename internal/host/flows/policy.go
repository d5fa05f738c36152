package flows

import (
	"errors"
	"net/netip"
	"slices"
	"sync"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/linux/conntrack"
)

// ends returns the real client and server, whatever NAT has made of them.
func ends(c conntrack.Connection) [2]netip.Addr {
	return [2]netip.Addr{c.Original.Src.Addr(), c.Reply.Src.Addr()}
}

// Forget deletes every connection from or to the addresses, so that their next owner
// is let into none.
func Forget(addrs []netip.Addr) error {
	if len(addrs) == 0 {
		return nil
	}
	return conntrack.Review(0, func(c conntrack.Connection) conntrack.Fate {
		if both := ends(c); slices.Contains(addrs, both[0]) || slices.Contains(addrs, both[1]) {
			return conntrack.Delete
		}
		return conntrack.Keep
	})
}

// Forbidden ends the connections that a policy in force would not allow, and deletes
// those of the addresses that their containers have left. Those of orphans stay.
func Forbidden(domains []*spec.Evaluator, left, orphans []netip.Addr) error {
	return conntrack.Review(tables.EndedMark, func(c conntrack.Connection) conntrack.Fate {
		both := ends(c)
		either := func(f func(netip.Addr) bool) bool { return f(both[0]) || f(both[1]) }
		switch {
		case either(func(addr netip.Addr) bool { return slices.Contains(left, addr) }):
			return conntrack.Delete
		case either(func(addr netip.Addr) bool { return slices.Contains(orphans, addr) }):
			return conntrack.Keep // their identity is not known here
		}
		return judge(domains, c)
	})
}

// Demoted is Forbidden for the connections of some addresses on other nodes. It asks for
// the domains only if there is one.
func Demoted(addrs map[netip.Addr]bool, read func() ([]*spec.Evaluator, error)) error {
	if len(addrs) == 0 {
		return nil
	}
	var readErr error
	domains := sync.OnceValue(func() (domains []*spec.Evaluator) {
		domains, readErr = read()
		return domains
	})
	err := conntrack.Review(tables.EndedMark, func(c conntrack.Connection) conntrack.Fate {
		if both := ends(c); addrs[both[0]] || addrs[both[1]] {
			return judge(domains(), c)
		}
		return conntrack.Keep
	})
	return errors.Join(err, readErr)
}

func judge(domains []*spec.Evaluator, c conntrack.Connection) conntrack.Fate {
	both, fate := ends(c), conntrack.Keep
	port := spec.PortOf(spec.Protocol(c.Protocol), c.Reply.Src.Port())
	for _, d := range domains {
		switch {
		case d.Audit:
		case slices.ContainsFunc(both[:], d.Vacant):
			return conntrack.Delete
		case !slices.ContainsFunc(both[:], d.Covers) || d.JudgeHere(both[0], both[1], port).Allowed():
		case port.Protocol() == spec.TCP:
			fate = conntrack.Mark
		default:
			return conntrack.Delete
		}
	}
	return fate
}
