package firewall

import (
	"cmp"
	"fmt"
	"net/netip"
	"strings"

	"nomad-bridge-cni/pkg/portmap"
)

// Stage is the place in the packet path where a rule acts.
type Stage int

const (
	// Input is for packets that end at the host, before any filter chain can accept them.
	Input Stage = iota
	// Guard is forwarding, before any filter chain can accept the packet.
	Guard
	// Admit is the FORWARD chain of the iptables filter table. No other table
	// can undo a drop there, so these rules go to iptables on both backends.
	Admit
	// SourceNAT is postrouting.
	SourceNAT
	// Exempt is just before mapped ports are translated.
	Exempt
)

// Conn is a condition on a packet's connection.
type Conn int

// The conditions.
const (
	AnyConn Conn = iota
	// Mapped is either direction of a connection to a mapped port.
	Mapped
	// MappedInbound is the client's direction of such a connection.
	MappedInbound
	// Solicited is Mapped, or part of an existing connection.
	Solicited
	// Unanswered is a packet that is no part of an existing connection.
	Unanswered
	// Invalid is a packet that connection tracking cannot place.
	Invalid
	// MappedLoopback is MappedInbound, from a client that asked for 127.0.0.0/8.
	MappedLoopback
	// Translated is a packet of a connection that has undergone any NAT.
	Translated
	// Settled is a packet of a connection whose handshake is over. No TCP SYN is among those.
	Settled
	// SettledDirect is Settled, and not Mapped.
	SettledDirect
)

// Action is what a rule does.
type Action int

// The actions.
const (
	Accept Action = iota
	Drop
	Return
	Masquerade
	ClampMSS
	SetMark
)

// Mark asks for masquerading. It is the stock plugin's default bit.
const Mark uint32 = 1 << portmap.DefaultMarkBit

// Match is a condition on one value. Its zero value matches everything.
type Match[T comparable] struct {
	Value T
	Not   bool
}

// Set reports whether m is a condition at all.
func (m Match[T]) Set() bool {
	var zero T
	return m.Value != zero
}

func is[T comparable](v T) Match[T]  { return Match[T]{Value: v} }
func not[T comparable](v T) Match[T] { return Match[T]{Value: v, Not: true} }

// Rule is one rule of a network, in terms that both backends can express.
type Rule struct {
	Stage Stage
	// Subnet is the subnet that the rule serves.
	Subnet netip.Prefix
	// Purpose follows the subnet in the rule's comment, and is shown to operators.
	Purpose  string
	Src, Dst Match[netip.Prefix]
	// In and Out are model.LinkPatterns.
	In, Out Match[string]
	Conn    Conn
	// FromHost matches a source address of the host's own.
	FromHost bool
	// Marked matches a packet that has the bit that Mark returns.
	Marked bool
	Action Action
	// OtherMark takes the place of Mark, unless it is 0.
	OtherMark uint32
	// Protocol and Port match the destination port, unless they are zero.
	Protocol portmap.Protocol
	Port     uint16
}

// Mark returns the bit that the rule sets or tests.
func (r Rule) Mark() uint32 { return cmp.Or(r.OtherMark, Mark) }

// Identity is text that differs between any two rules. Running containers' rules carry
// its checksum, so a new field must add nothing to it while it is zero.
func (r Rule) Identity() string {
	text := fmt.Sprintf("{%v %v %v %v %v %v %v %v %v %v %v}",
		r.Stage, r.Subnet, r.Purpose, r.Src, r.Dst, r.In, r.Out, r.Conn, r.FromHost, r.Marked, r.Action)
	if r.OtherMark != 0 {
		text += fmt.Sprint(r.OtherMark)
	}
	if r.Port != 0 {
		text += fmt.Sprint(r.Protocol, r.Port)
	}
	return text
}

// Comment identifies the rule to a reader, and its subnet to a later Sync.
func (r Rule) Comment() string { return r.Subnet.String() + " " + r.Purpose }

// SubnetOf returns the subnet that a rule's Comment names, if any.
func SubnetOf(comment string) netip.Prefix {
	text, _, _ := strings.Cut(comment, " ")
	subnet, _ := netip.ParsePrefix(text)
	return subnet
}
