package portmap

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// MaxMappings is the most mappings that one attachment may have.
const MaxMappings = 8192

// Protocol is a transport protocol, in lower case.
type Protocol string

// The protocols that can be mapped.
const (
	TCP  Protocol = "tcp"
	UDP  Protocol = "udp"
	SCTP Protocol = "sctp"
)

// Number returns the IP protocol number, or 0 for an unknown protocol.
func (p Protocol) Number() uint8 {
	switch p {
	case TCP:
		return 6
	case UDP:
		return 17
	case SCTP:
		return 132
	}
	return 0
}

// Mapping forwards one host port to one container port.
type Mapping struct {
	Protocol Protocol `json:"protocol"`
	// HostIP restricts the mapping to one host address. The zero value stands
	// for every address, and 0.0.0.0 or :: for every address of that family.
	HostIP        netip.Addr `json:"hostIP,omitzero"`
	HostPort      uint16     `json:"hostPort"`
	ContainerPort uint16     `json:"containerPort"`
}

// String names the host side, as in "8080/tcp" or "192.0.2.1:8080/tcp".
func (m Mapping) String() string {
	if m.HostIP.IsValid() {
		return fmt.Sprintf("%s/%s", netip.AddrPortFrom(m.HostIP, m.HostPort), m.Protocol)
	}
	return fmt.Sprintf("%d/%s", m.HostPort, m.Protocol)
}

// Specific reports whether m is bound to a single host address.
func (m Mapping) Specific() bool {
	return m.HostIP.IsValid() && !m.HostIP.IsUnspecified()
}

// Serves reports whether m applies to the address family of addr.
func (m Mapping) Serves(addr netip.Addr) bool {
	return !m.HostIP.IsValid() || m.HostIP.Is4() == addr.Is4()
}

// Conflicts reports whether some packet matches both mappings.
func (m Mapping) Conflicts(o Mapping) bool {
	switch {
	case m.Protocol != o.Protocol || m.HostPort != o.HostPort:
		return false
	case m.Specific() && o.Specific():
		return m.HostIP == o.HostIP
	}
	return !o.HostIP.IsValid() || m.Serves(o.HostIP)
}

// Parse reads the portMappings capability. Keys and protocols may be in any
// letter case, and a missing protocol is TCP. Repeats are dropped, and specific
// mappings come first so that they match before a wildcard of the same port.
func Parse(data []byte) ([]Mapping, error) {
	var entries []entry
	if err := json.Unmarshal(data, &entries); err != nil {
		return nil, fmt.Errorf(`portMappings: want a list like [{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}]: %w`, err)
	}
	if len(entries) > MaxMappings {
		return nil, fmt.Errorf("portMappings: %d entries exceed the limit of %d; map fewer ports", len(entries), MaxMappings)
	}
	var specific, wildcard []Mapping
	seen := make(map[Mapping]uint16, len(entries))
	for i, e := range entries {
		m, err := e.mapping()
		if err != nil {
			return nil, fmt.Errorf("portMappings[%d].%w", i, err)
		}
		host := Mapping{Protocol: m.Protocol, HostIP: m.HostIP, HostPort: m.HostPort}
		to, repeated := seen[host]
		switch {
		case repeated && to != m.ContainerPort:
			return nil, fmt.Errorf("portMappings[%d].hostPort: %s leads to both container port %d and %d; keep one",
				i, m, to, m.ContainerPort)
		case repeated:
		case m.Specific():
			specific = append(specific, m)
		default:
			wildcard = append(wildcard, m)
		}
		seen[host] = m.ContainerPort
	}
	return slices.Concat(specific, wildcard), nil
}

type entry struct {
	HostPort      int64  `json:"hostPort"`
	ContainerPort int64  `json:"containerPort"`
	Protocol      string `json:"protocol"`
	HostIP        string `json:"hostIP"`
}

func (e entry) mapping() (m Mapping, err error) {
	if m.HostPort, err = port("hostPort", e.HostPort); err != nil {
		return m, err
	}
	if m.ContainerPort, err = port("containerPort", e.ContainerPort); err != nil {
		return m, err
	}
	m.Protocol = Protocol(strings.ToLower(e.Protocol))
	if m.Protocol == "" {
		m.Protocol = TCP
	}
	if m.Protocol.Number() == 0 {
		return m, fmt.Errorf("protocol: %q cannot be mapped; use tcp, udp or sctp", e.Protocol)
	}
	if e.HostIP == "" {
		return m, nil
	}
	addr, err := netip.ParseAddr(e.HostIP)
	if err != nil || addr.Zone() != "" || addr.IsMulticast() {
		return m, fmt.Errorf("hostIP: %q is not a unicast IP address; give one of the host's, or leave it out for all", e.HostIP)
	}
	m.HostIP = addr.Unmap()
	return m, nil
}

func port(field string, n int64) (uint16, error) {
	if n < 1 || n > 65535 {
		return 0, fmt.Errorf("%s: %d is not a port; use 1 to 65535", field, n)
	}
	return uint16(n), nil
}
