package nft

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

func TestMeaning(t *testing.T) {
	rule := slices.Concat[Exprs]
	header := func(offset, size uint32) Field {
		return Payload(nftables.SetDatatype{Bytes: size}, expr.PayloadBaseNetworkHeader, offset)
	}
	src, dst := IPv4.Src(), IPv4.Dst()
	subnet := netip.MustParsePrefix("10.1.2.0/24")
	slash24 := src.Masked([]byte{255, 255, 255, 0})
	ordered := func(op expr.CmpOp, data ...byte) Exprs { return Exprs{&expr.Cmp{Op: op, Register: 1, Data: data}} }
	snat := func(nat expr.NAT) Exprs {
		nat.Family = unix.NFPROTO_IPV4
		return Exprs{&nat}
	}
	sets := map[string]*Set{
		"a":     {Name: "a", Key: nftables.TypeIPAddr},
		"b":     {Name: "b", Key: nftables.TypeIPAddr},
		"pairs": {Name: "pairs", Key: Concat(nftables.TypeIFName, nftables.TypeIPAddr)},
	}
	pairsAsNFTLoadsThem := rule(InLink().Load(1), src.Load(2), Exprs{&expr.Lookup{SourceRegister: 1, SetName: "pairs"}})

	for _, c := range []struct {
		name string
		a, b Exprs
		same bool
	}{
		{"tests in another order", rule(IPv4.Packet(), Established(), Drop()), rule(Established(), IPv4.Packet(), Drop()), true},
		{"a test made twice", rule(IPv4.Packet(), IPv4.Packet()), IPv4.Packet(), true},
		{"a prefix as a mask and as three bytes", slash24.Is(10, 1, 2, 0), header(12, 3).Is(10, 1, 2), true},
		{"the same, negated", slash24.IsNot(10, 1, 2, 0), header(12, 3).IsNot(10, 1, 2), true},
		{"adjacent fields in one load", rule(src.Is(1, 2, 3, 4), dst.Is(5, 6, 7, 8)), header(12, 8).Is(1, 2, 3, 4, 5, 6, 7, 8), true},
		{"a range as two tests", src.Between([]byte{10, 1, 2, 0}, []byte{10, 1, 2, 255}), rule(src.Load(1), ordered(expr.CmpOpGte, 10, 1, 2, 0), ordered(expr.CmpOpLte, 10, 1, 2, 255)), true},
		{"other registers", In("pairs", InLink(), src), pairsAsNFTLoadsThem, true},
		{"a counter's values", Count(), Exprs{&expr.Counter{Packets: 7, Bytes: 700}}, true},
		{"the kernel's defaults for NAT", rule(src.Load(1), snat(expr.NAT{RegAddrMin: 1})), rule(src.Load(2), snat(expr.NAT{RegAddrMin: 2, RegAddrMax: 2})), true},

		{"another verdict", Drop(), Accept(), false},
		{"another chain", Jump("a"), Jump("b"), false},
		{"no verdict", rule(Count(), Drop()), Count(), false},
		{"another operand", src.Is(10, 1, 2, 3), src.Is(10, 1, 2, 4), false},
		{"another field", src.Is(10, 1, 2, 3), dst.Is(10, 1, 2, 3), false},
		{"a negation", src.Is(10, 1, 2, 3), src.IsNot(10, 1, 2, 3), false},
		{"a shorter prefix", slash24.Is(10, 1, 2, 0), src.Masked([]byte{255, 255, 254, 0}).Is(10, 1, 2, 0), false},
		{"a test that never holds", slash24.Is(10, 1, 2, 0), slash24.Is(10, 1, 2, 1), false},
		{"negated fields in one load", rule(src.IsNot(1, 2, 3, 4), dst.IsNot(5, 6, 7, 8)), header(12, 8).IsNot(1, 2, 3, 4, 5, 6, 7, 8), false},
		{"a name and the start of one", InLink().Is(LinkName("veth")...), InLink().Is([]byte("veth")...), false},
		{"the outside of a range", src.Inside(subnet), src.Outside(subnet), false},
		{"another set", In("a", src), In("b", src), false},
		{"a negated lookup", In("a", src), NotIn("a", src), false},
		{"another second part of a key", In("pairs", InLink(), src), In("pairs", InLink(), dst), false},
		{"a test after an action", rule(Established(), SetMark(1, 1)), rule(SetMark(1, 1), Established()), false},
		{"another mark", SetMark(1, 1), SetMark(1, 0), false},
		{"another address for NAT", rule(src.Load(1), snat(expr.NAT{RegAddrMin: 1})), rule(dst.Load(1), snat(expr.NAT{RegAddrMin: 1})), false},
		{"random ports", Exprs{&expr.Masq{}}, Exprs{&expr.Masq{Random: true}}, false},
		{"an unknown expression", Drop(), rule(Exprs{&expr.Quota{Bytes: 1}}, Drop()), false},
	} {
		a, errA := meaningOfExprs(nftables.TableFamilyINet, sets, c.a)
		b, errB := meaningOfExprs(nftables.TableFamilyINet, sets, c.b)
		if errA != nil || errB != nil {
			t.Fatal(c.name, errA, errB)
		}
		if slices.Equal(a, b) != c.same {
			t.Errorf("%s: the same is %t, but got\n%+v\n%+v", c.name, c.same, a, b)
		}
	}
}
