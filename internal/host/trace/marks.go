package trace

import (
	"cmp"
	"encoding/binary"
	"slices"
	"strconv"
	"strings"

	"nomad-bridge-cni/internal/host/firewall/iptables"
)

// Mark is a packet's or a connection's mark.
type Mark struct {
	Value uint32
	// Unknown has the bits that a rule may or may not have changed. Value lacks them.
	Unknown uint32
}

var unknownMark = Mark{Unknown: ^uint32(0)}

// or returns what is known of a mark that is either m or o.
func (m Mark) or(o Mark) Mark {
	unknown := m.Unknown | o.Unknown | (m.Value ^ o.Value)
	return Mark{m.Value &^ unknown, unknown}
}

// with clears the bits of cleared, and then flips those that from has within taken.
func (m Mark) with(cleared uint32, from Mark, taken uint32) Mark {
	unknown := m.Unknown&^cleared | from.Unknown&taken
	return Mark{(m.Value&^cleared ^ from.Value&taken) &^ unknown, unknown}
}

// bytes returns the mark as a register holds it, or nil if it is not all known.
func (m Mark) bytes() []byte {
	if m.Unknown != 0 {
		return nil
	}
	return binary.NativeEndian.AppendUint32(nil, m.Value)
}

// markIn returns the mark that a register holds. Nil stands for a value that is unknown.
func markIn(register []byte) Mark {
	if register == nil {
		return unknownMark
	}
	return Mark{Value: binary.NativeEndian.Uint32(register)}
}

// is tests the mark against iptables' "value/mask".
func (m Mark) is(text string) (holds, known bool) {
	value, mask := parseMark(text)
	holds = m.Value&mask == value&^m.Unknown
	return holds, !holds || m.Unknown&mask == 0
}

// parseMark reads "0x1/0xff". A missing mask or value has every bit.
func parseMark(text string) (value, mask uint32) {
	number := func(text string) uint32 {
		n, _ := strconv.ParseUint(cmp.Or(text, "0xffffffff"), 0, 32) // iptables-save prints only valid numbers.
		return uint32(n)
	}
	valueText, maskText, _ := strings.Cut(text, "/")
	return number(valueText), number(maskText)
}

// remark gives the packet and its connection new marks. If it is not certain that the rule
// applies, the bits that would change become unknown. by names the rule's chain.
func (p *Packet) remark(packet, conn Mark, certain bool, by string) {
	if !certain {
		packet = packet.or(p.Mark)
		conn = conn.or(p.ConnMark)
	}
	if packet.Value != p.Mark.Value {
		p.MarkedBy = by
	}
	lostBefore := p.LostPortMark()
	p.Mark, p.ConnMark = packet, conn
	if p.LostPortMark() && !lostBefore {
		p.ClearedBy = by
	}
}

// marks returns the packet's and the connection's marks after the rule's target.
func (r Rule) marks(p Packet) (packet, conn Mark) {
	const all = ^uint32(0)
	packet, conn = p.Mark, p.ConnMark
	args := iptables.Split(r.Spec)
	value, mask := parseMark(cmp.Or(args.Value("--set-xmark"), args.Value("--tproxy-mark")))
	packetMask, _ := parseMark(args.Value("--nfmask"))
	connMask, _ := parseMark(args.Value("--ctmask"))
	switch {
	case r.Target != "CONNMARK":
		packet = packet.with(mask, Mark{Value: value}, all)
	case slices.Contains(args, "--restore-mark"):
		packet = packet.with(packetMask, conn, connMask)
	case slices.Contains(args, "--save-mark"):
		conn = conn.with(connMask, packet, packetMask)
	default:
		conn = conn.with(mask, Mark{Value: value}, all)
	}
	return packet, conn
}

func (r Rule) setsMarks() bool {
	return r.Target == "MARK" || r.Target == "CONNMARK" || r.Target == "TPROXY"
}
