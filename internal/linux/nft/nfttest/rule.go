package nfttest

import (
	"bytes"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/google/nftables/expr"
	"go4.org/netipx"

	"nomad-bridge-cni/internal/linux/nft"
)

// speller prints one rule. In our rules an expression uses all that was loaded since the last one did.
type speller struct {
	words  []string
	loaded []field
}

func spell(rule nft.Exprs) string {
	var s speller
	for _, e := range rule {
		s.take(e)
	}
	return strings.Join(s.words, " ")
}

func (s *speller) load(f field) { s.loaded = append(s.loaded, f) }

func (s *speller) say(format string, args ...any) {
	s.words = append(s.words, fmt.Sprintf(format, args...))
}

// use returns what has been loaded, as one field.
func (s *speller) use() field {
	joined := s.loaded[0]
	for _, f := range s.loaded[1:] {
		joined.name += " . " + f.name
	}
	s.loaded = nil
	return joined
}

func (s *speller) take(e expr.Any) {
	switch e := e.(type) {
	case *expr.Meta:
		s.meta(e)
	case *expr.Ct:
		s.conntrack(e)
	case *expr.Payload:
		s.load(headerField(e))
	case *expr.Fib:
		s.load(routeField(e))
	case *expr.Rt:
		s.load(field{name: "rt mtu"})
	case *expr.Immediate:
		s.load(constant(e.Data))
	case *expr.Bitwise:
		s.bitwise(e)
	case *expr.Byteorder:
		s.load(field{name: "hton(" + s.use().name + ")"})
	case *expr.Cmp:
		s.compare(e)
	case *expr.Range:
		s.between(e)
	case *expr.Lookup:
		s.lookup(e)
	default:
		s.action(e)
	}
}

func constant(data []byte) field {
	if isZero(data) {
		return field{name: "0"}
	}
	if isPort := len(data) == 2; isPort {
		return field{name: decimal(data)}
	}
	return field{name: address(data)}
}

func isZero(data []byte) bool { return !slices.ContainsFunc(data, func(b byte) bool { return b != 0 }) }

func negation(negated bool) string {
	if negated {
		return "!= "
	}
	return ""
}

func (s *speller) meta(e *expr.Meta) {
	if !e.SourceRegister {
		s.load(metaFields[e.Key])
		return
	}
	value := s.use()
	if value.mask != nil {
		value.name += " & " + value.format(value.mask)
	}
	s.say("%s set %s", metaFields[e.Key].name, value.name)
}

// conntrack takes a rule that sets something to set a label, since ours set nothing else.
func (s *speller) conntrack(e *expr.Ct) {
	if !e.SourceRegister {
		s.load(conntrackFields[e.Key])
		return
	}
	s.use()
	s.say("ct label set")
}

func (s *speller) bitwise(e *expr.Bitwise) {
	f := s.use()
	if isZero(e.Xor) {
		f.mask = e.Mask
	} else {
		f.name = fmt.Sprintf("%s & %s ^ %s", f.name, f.format(e.Mask), f.format(e.Xor))
	}
	s.load(f)
}

func (s *speller) compare(e *expr.Cmp) {
	f := s.use()
	not := negation(e.Op == expr.CmpOpNeq)
	ones, bits := net.IPMask(f.mask).Size()
	switch {
	case f.mask == nil:
		s.say("%s %s%s", f.name, not, f.format(e.Data))
	case bits > 0 && strings.HasSuffix(f.name, "addr"):
		s.say("%s %s%s/%d", f.name, not, f.format(e.Data), ones)
	case isZero(e.Data) && e.Op == expr.CmpOpNeq:
		s.say("%s has %s", f.name, f.format(f.mask))
	case isZero(e.Data):
		s.say("%s lacks %s", f.name, f.format(f.mask))
	default:
		s.say("%s & %s %s%s", f.name, f.format(f.mask), not, f.format(e.Data))
	}
}

func (s *speller) between(e *expr.Range) {
	f := s.use()
	text := f.format(e.FromData) + "-" + f.format(e.ToData)
	first, _ := netip.AddrFromSlice(e.FromData)
	last, _ := netip.AddrFromSlice(e.ToData)
	if prefix, ok := netipx.IPRangeFrom(first, last).Prefix(); ok {
		text = prefix.String()
	}
	s.say("%s %s%s", f.name, negation(e.Op == expr.CmpOpNeq), text)
}

func (s *speller) lookup(e *expr.Lookup) {
	key := s.use().name
	if e.IsDestRegSet {
		s.load(field{name: key + " map @" + e.SetName})
		return
	}
	s.say("%s %s@%s", key, negation(e.Invert), e.SetName)
}

var verdictNames = map[expr.VerdictKind]string{
	expr.VerdictAccept: "accept", expr.VerdictDrop: "drop", expr.VerdictReturn: "return",
	expr.VerdictJump: "jump ", expr.VerdictGoto: "goto ",
}

func (s *speller) action(e expr.Any) {
	switch e := e.(type) {
	case *expr.Verdict:
		s.say("%s%s", verdictNames[e.Kind], e.Chain)
	case *expr.NAT:
		s.say("%s to %s", [...]string{expr.NATTypeSourceNAT: "snat", expr.NATTypeDestNAT: "dnat"}[e.Type], s.use().name)
	case *expr.Masq:
		if e.ToPorts {
			s.say("masquerade to %s", s.use().name)
		} else {
			s.say("masquerade")
		}
	case *expr.Exthdr:
		s.say("tcp option %d set %s", e.Type, s.use().name)
	case *expr.Dynset:
		s.say("update @%s { %s }", e.SetName, s.use().name)
	case *expr.Limit:
		s.say("limit rate %d burst %d", e.Rate, e.Burst)
	case *expr.Log:
		s.say("log %q", bytes.TrimRight(e.Data, "\x00"))
	default: // The rest are known by their kind alone, such as "counter".
		s.say("%s", strings.ToLower(strings.TrimPrefix(fmt.Sprintf("%T", e), "*expr.")))
	}
}
