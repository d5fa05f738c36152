package spec

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Protocol is an IP protocol's number.
type Protocol uint8

// The protocols that can be named. ICMP stands for ICMPv6 as well.
const (
	ICMP Protocol = 1
	TCP  Protocol = 6
	UDP  Protocol = 17
	SCTP Protocol = 132
)

// PortProtocols lists the protocols that have ports.
func PortProtocols() []Protocol { return []Protocol{TCP, UDP, SCTP} }

func (p Protocol) String() string {
	const icmpv6 = 58
	switch p {
	case TCP:
		return "tcp"
	case UDP:
		return "udp"
	case SCTP:
		return "sctp"
	case ICMP, icmpv6:
		return "icmp"
	}
	return "protocol " + strconv.Itoa(int(p))
}

// Port is a protocol and a port number. Those of one protocol are consecutive.
type Port uint32

const lastPort Port = 1<<24 - 1

// PortOf returns a port. Its number does not matter if the protocol has none.
func PortOf(protocol Protocol, number uint16) Port { return Port(protocol)<<16 | Port(number) }

// Protocol returns the port's protocol.
func (p Port) Protocol() Protocol { return Protocol(p >> 16) }

// Number returns the port's number.
func (p Port) Number() uint16 { return uint16(p) }

func (p Port) String() string {
	if !slices.Contains(PortProtocols(), p.Protocol()) {
		return p.Protocol().String()
	}
	return PortRange{p, p}.String()
}

// PortRange includes both of its ends.
type PortRange struct{ First, Last Port }

func (r PortRange) String() string {
	if r.First == r.Last {
		return fmt.Sprintf("%d/%s", r.First.Number(), r.First.Protocol())
	}
	return fmt.Sprintf("%d-%d/%s", r.First.Number(), r.Last.Number(), r.First.Protocol())
}

// Ports is a set, as ranges in order that do not touch.
type Ports []PortRange

// AllPorts returns every port of every protocol.
func AllPorts() Ports { return Ports{{0, lastPort}} }

// All reports whether nothing is left out.
func (p Ports) All() bool { return len(p) == 1 && p[0] == PortRange{0, lastPort} }

// Contains reports whether port is in the set.
func (p Ports) Contains(port Port) bool {
	return slices.ContainsFunc(p, func(r PortRange) bool { return r.First <= port && port <= r.Last })
}

func (p Ports) union(o Ports) (all Ports) {
	ranges := slices.Concat(p, o)
	slices.SortFunc(ranges, func(a, b PortRange) int { return cmp.Compare(a.First, b.First) })
	for _, r := range ranges {
		if last := len(all) - 1; last >= 0 && r.First <= all[last].Last+1 {
			all[last].Last = max(all[last].Last, r.Last)
		} else {
			all = append(all, r)
		}
	}
	return all
}

func (p Ports) complement() (rest Ports) {
	var next Port
	for _, r := range p {
		if r.First > next {
			rest = append(rest, PortRange{next, r.First - 1})
		}
		next = r.Last + 1
	}
	if next <= lastPort {
		rest = append(rest, PortRange{next, lastPort})
	}
	return rest
}

func (p Ports) without(o Ports) Ports {
	if len(p) == 0 || len(o) == 0 {
		return p
	}
	return p.complement().union(o).complement()
}

func (p Ports) String() string {
	switch {
	case p.All():
		return "any port"
	case p.Contains(0): // No list in a file has port 0, so the set is all ports less such a list.
		return "any port but " + p.complement().String()
	}
	texts := make([]string, len(p))
	for i, r := range p {
		texts[i] = r.String()
	}
	return strings.Join(texts, ", ")
}

// MarshalText implements encoding.TextMarshaler.
func (p Ports) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

// ParsePorts reads one item of a "ports" list.
func ParsePorts(text string) (ports Ports, err error) {
	numbers, name, named := strings.Cut(text, "/")
	from, to, isRange := strings.Cut(numbers, "-")
	if !isRange {
		to = from
	}
	first, firstErr := strconv.ParseUint(from, 10, 16)
	last, lastErr := strconv.ParseUint(to, 10, 16)
	numeric := firstErr == nil && lastErr == nil
	if !numeric || first == 0 || last < first {
		return nil, errors.New("is not a port from 1 to 65535, or a rising range of them")
	}
	for _, protocol := range PortProtocols() {
		implied := !named && protocol != SCTP
		if implied || strings.EqualFold(name, protocol.String()) {
			ports = append(ports, PortRange{PortOf(protocol, uint16(first)), PortOf(protocol, uint16(last))})
		}
	}
	if ports == nil {
		return nil, errors.New("has a protocol other than tcp, udp or sctp")
	}
	return ports, nil
}
