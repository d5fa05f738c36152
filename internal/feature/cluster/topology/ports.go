package topology

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// Ports are a node's mapped ports. A variable has little room, so in JSON each is one short text,
// and neighbours that differ only in their protocol share one:
//
//	"tcp+udp 0.0.0.0:8080 10.64.1.2:80"
//
// An exception to a mapping on every address lacks the last part.
type Ports model.MappedPorts

// PortsAt returns those of the node's ports that answer at one of its addresses. In front of its NAT
// they are the same as behind it.
func (n Node) PortsAt(ports Ports, addr netip.Addr) model.MappedPorts {
	if addr != n.Endpoint() {
		return model.MappedPorts(ports).On(addr)
	}
	found := model.MappedPorts(ports).On(n.LocalEndpoint())
	for i, port := range found {
		found[i].At = netip.AddrPortFrom(addr, port.At.Port())
	}
	return found
}

// MarshalJSON implements json.Marshaler.
func (ports Ports) MarshalJSON() ([]byte, error) {
	var texts []string
	for rest := ports; len(rest) > 0; {
		first := rest[0]
		var protocols []string
		for len(rest) > 0 && rest[0].At == first.At && rest[0].To == first.To {
			protocols = append(protocols, string(rest[0].Protocol))
			rest = rest[1:]
		}
		text := strings.Join(protocols, "+") + " " + first.At.String()
		if first.To.IsValid() {
			text += " " + first.To.String()
		}
		texts = append(texts, text)
	}
	return json.Marshal(texts)
}

// UnmarshalJSON implements json.Unmarshaler.
func (ports *Ports) UnmarshalJSON(data []byte) error {
	var texts []string
	if err := json.Unmarshal(data, &texts); err != nil {
		return err
	}
	*ports = nil
	for _, text := range texts {
		parsed, err := parsePorts(text)
		if err != nil {
			return fmt.Errorf("mapped port %.80q: %w", text, err)
		}
		*ports = append(*ports, parsed...)
	}
	return nil
}

func parsePorts(text string) (ports Ports, err error) {
	protocols, ends, _ := strings.Cut(text, " ")
	at, to, hasTarget := strings.Cut(ends, " ")

	var port model.MappedPort
	port.At, err = netip.ParseAddrPort(at)
	if err == nil && hasTarget {
		port.To, err = netip.ParseAddrPort(to)
	}
	if err != nil {
		return nil, err
	}

	for name := range strings.SplitSeq(protocols, "+") {
		port.Protocol = portmap.Protocol(name)
		if port.Protocol != portmap.TCP && port.Protocol != portmap.UDP && port.Protocol != portmap.SCTP {
			return nil, errors.New("unknown protocol")
		}
		ports = append(ports, port)
	}
	return ports, nil
}
