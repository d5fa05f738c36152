package inspect

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/host/firewall"
)

// target is a port of a server, with the ways that lead to it through this host.
type target struct {
	server end
	port   spec.Port
	ways   []firewall.Way
}

// firewall returns the host's rules as they are with the view's policy in force.
func (v View) firewall() *firewall.Evaluator {
	want := v.Firewall
	want.Joined = append(slices.Clip(want.Joined), v.Subnets) // A draft may be for networks that are not joined yet.
	return firewall.NewEvaluator(firewall.Target{Rules: want})
}

// targets returns where a connection to a server's port really ends. A port of the host may
// be mapped to another container on each of the host's addresses.
func (v View) targets(rules *firewall.Evaluator, client, server end, port spec.Port) []target {
	if container, containerPort, mapped := v.Follow(server.addr, port); mapped {
		return []target{{server: v.endAt(container), port: containerPort}}
	}
	if server.Kind != spec.Host {
		return []target{{server, port, waysTo(rules, server, port)}}
	}
	var targets []target
	for _, way := range mappingsOn(rules, client, server, port) {
		mapped := target{server: v.endAt(way.To.Addr()), port: spec.PortOf(port.Protocol(), way.To.Port())}
		at := slices.IndexFunc(targets, func(t target) bool { return t.server.Endpoint == mapped.server.Endpoint && t.port == mapped.port })
		if at < 0 {
			at = len(targets)
			targets = append(targets, mapped)
		}
		targets[at].ways = append(targets[at].ways, way)
	}
	if len(targets) == 0 {
		return []target{{server: server, port: port}}
	}
	return targets
}

func socketOf(addr netip.Addr, port spec.Port) firewall.Socket {
	return firewall.Socket{Protocol: uint8(port.Protocol()), AddrPort: netip.AddrPortFrom(addr, port.Number())}
}

// mappingsOn returns the mapped ways that start at a port of the host. If the host was not
// named by an address, they are those on any address of a family that the client has.
func mappingsOn(rules *firewall.Evaluator, client, host end, port spec.Port) []firewall.Way {
	if host.addr.IsValid() {
		if way := rules.Follow(socketOf(host.addr, port)); way.Mapped() {
			return []firewall.Way{way}
		}
		return nil
	}
	return slices.DeleteFunc(rules.Mappings(), func(way firewall.Way) bool {
		usable := client.Kind == spec.Host || len(client.sourcesFor(way)) > 0
		return !usable || way.Asked != socketOf(way.Asked.Addr(), port)
	})
}

// waysTo returns the direct ways to a port of a server on this host, and then the mapped ones.
func waysTo(rules *firewall.Evaluator, server end, port spec.Port) []firewall.Way {
	var direct []firewall.Way
	for _, addr := range server.addrs {
		if rules.Serves(addr) {
			direct = append(direct, firewall.Direct(socketOf(addr, port)))
		}
	}
	mapped := slices.DeleteFunc(rules.Mappings(), func(way firewall.Way) bool {
		return !slices.Contains(direct, firewall.Direct(way.To))
	})
	return append(direct, mapped...)
}

// sourcesFor returns the client's addresses that are of the way's family.
func (e end) sourcesFor(way firewall.Way) []netip.Addr {
	return slices.DeleteFunc(slices.Clone(e.addrs), func(addr netip.Addr) bool { return addr.Is4() != way.To.Addr().Is4() })
}

// findPath tries the ways in turn. The text names the first that is open, and the rule that
// closes each one before it. With no way to try, there is nothing against the connection.
func (v View) findPath(rules *firewall.Evaluator, client end, ways []firewall.Way) (text string, open bool) {
	if client.Kind == spec.Host {
		return "", true
	}
	var closed []string
	for _, way := range ways {
		var refusal string
		for _, source := range client.sourcesFor(way) {
			rule, dropped := rules.Drops(source, way)
			if !dropped {
				return strings.Join(slices.Insert(closed, 0, v.describe(way)), "; "), true
			}
			refusal = fmt.Sprintf("the rule %q drops it %s", rule.Comment(), v.describe(way))
		}
		if refusal != "" {
			closed = append(closed, refusal)
		}
	}
	if len(closed) > 0 && !slices.ContainsFunc(ways, firewall.Way.Mapped) {
		closed = append(closed, "no port of the host is mapped to it")
	}
	return strings.Join(closed, "; "), len(closed) == 0
}

func (v View) describe(way firewall.Way) string {
	asked := way.Asked.Addr()
	switch {
	case way.Mapped() && asked.IsUnspecified():
		return fmt.Sprintf("through the host's port %d", way.Asked.Port())
	case way.Mapped():
		return "through the host's " + way.Asked.String()
	case v.Vacant(asked):
		return "straight to a container that starts later"
	}
	return "straight to " + asked.String()
}
