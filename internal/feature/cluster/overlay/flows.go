package overlay

import (
	"context"
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/conntrack"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// The kernel translates a flow at its first packet, and a steady UDP sender keeps its flow for ever.
// So when a peer's port comes to lead elsewhere, the flows to it must be deleted.

// Describe words the differences of the tables. If they move a peer's UDP port, it also returns the
// work of deleting that port's flows.
func Describe(differences []nft.Difference) model.Report {
	report := model.Report{Drift: nft.Describe(differences)}
	moved := movedPorts{}
	for _, d := range differences {
		moved.add(d)
	}
	if len(moved) > 0 {
		report.Later = []model.Task{moved.deleteFlows}
	}
	return report
}

// movedPorts holds the UDP ports of the peers that have come, gone or changed.
type movedPorts map[netip.AddrPort]move

type move struct {
	// to is where the port leads now. It is not valid for one that has gone.
	to netip.AddrPort
	// wasKnown means that it led elsewhere before.
	wasKnown bool
}

func (moved movedPorts) add(d nft.Difference) {
	for _, e := range d.Stale {
		if at, _, ok := udpPortIn(e); ok {
			moved[at] = move{wasKnown: true}
		}
	}
	for _, e := range d.Missing {
		if at, to, ok := udpPortIn(e); ok {
			moved[at] = move{to: to, wasKnown: moved[at].wasKnown}
		}
	}
}

// udpPortIn decodes an element that portElement has made, if it is for UDP.
func udpPortIn(e nft.Element) (at, to netip.AddrPort, ok bool) {
	const word = 4 // A protocol and a port are each padded to this.
	f := nft.IPv4
	if e.Set == nft.IPv6.Set(mapPorts) {
		f = nft.IPv6
	}
	size := int(f.AddrType().Bytes)
	wellFormed := e.Set == f.Set(mapPorts) && len(e.Key) == size+2*word && len(e.Value) == size+word
	if !wellFormed || e.Key[size] != unix.IPPROTO_UDP {
		return at, to, false
	}
	return addrPort(e.Key[:size], e.Key[size+word:]), addrPort(e.Value[:size], e.Value[size:]), true
}

func addrPort(addr, port string) netip.AddrPort {
	ip, _ := netip.AddrFromSlice([]byte(addr))
	return netip.AddrPortFrom(ip, binary.BigEndian.Uint16([]byte(port)))
}

func (moved movedPorts) deleteFlows(context.Context) (report model.Report) {
	filter := conntrack.Filter{Ports: map[uint16]bool{}}
	for at := range moved {
		filter.Ports[at.Port()] = true
		filter.IPv4 = filter.IPv4 || at.Addr().Is4()
		filter.IPv6 = filter.IPv6 || at.Addr().Is6()
	}
	flows, err := filter.List()
	if err == nil {
		err = conntrack.Remove(slices.DeleteFunc(flows, moved.inOrder))
	}
	if err != nil {
		report.Fail(model.Failure{Area: model.InFeatureRules}, fmt.Errorf("delete the flows to other nodes' former ports: %w", err))
	}
	return report
}

// inOrder reports whether a flow may stay.
func (moved movedPorts) inOrder(flow conntrack.Connection) bool {
	m, hasMoved := moved[flow.Original.Dst]
	switch {
	case !hasMoved:
		return true
	case flow.Redirected():
		return flow.Reply.Src == m.to
	}
	// A conversation that began before the nodes listed their ports goes on masqueraded, for as long as
	// the port's container does. Any other flow would be judged as one for the peer's host, or be refused there.
	refused := flow.Reply.Dst.Port() >= model.FirstContainerPort
	return flow.Replied && !m.wasKnown && !refused
}
