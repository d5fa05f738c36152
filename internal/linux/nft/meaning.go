package nft

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// meaning is the normal form of a rule: what it tests and does, however that is spelled.
//
// The kernel adds defaults to a rule that it is given. nft, when it loads a ruleset that it has
// saved, also picks other registers, moves the test of the IP version, loads only the whole
// bytes of a prefix, joins the tests of adjacent fields, and splits a range in two. None of
// that shows here, and neither do a counter's values. Rules with equal meanings do the same.
type meaning []step

// step is a test or an action. The tests between two actions are sorted.
type step struct {
	verb, subject string
	offset        int
	mask, operand string
}

func compareSteps(a, b step) int {
	return cmp.Or(
		strings.Compare(a.verb, b.verb),
		strings.Compare(a.subject, b.subject),
		cmp.Compare(a.offset, b.offset),
		strings.Compare(a.mask, b.mask),
		strings.Compare(a.operand, b.operand),
	)
}

func meaningOfKernelRule(sets map[string]*Set, rule KernelRule) meaning {
	in := interpreter{sets: sets}
	for _, e := range rule.Exprs.All() {
		in.take(e)
	}
	return in.finish()
}

// meaningOfExprs encodes the expressions, so that one interpreter serves both sides of a
// comparison. The library's decoder could not: it fails on a conntrack key with a direction.
func meaningOfExprs(family nftables.TableFamily, sets map[string]*Set, exprs Exprs) (meaning, error) {
	in := interpreter{sets: sets}
	for _, e := range exprs {
		encoded, err := expr.Marshal(byte(family), e)
		if err != nil {
			return nil, err
		}
		in.take(encoded)
	}
	return in.finish(), nil
}

// interpreter works out a meaning, one expression at a time.
type interpreter struct {
	// sets tells how many bytes a lookup reads and writes.
	sets      map[string]*Set
	registers registers
	steps     meaning
	// tests are those since the last action.
	tests []step
}

func (in *interpreter) test(s step) { in.tests = append(in.tests, s) }

func (in *interpreter) act(verb string, operands ...string) {
	in.steps = append(in.finish(), step{verb: verb, operand: strings.Join(operands, " ")})
	in.tests = in.tests[:0]
}

func (in *interpreter) finish() meaning {
	slices.SortFunc(in.tests, compareSteps)
	return append(in.steps, slices.Compact(in.tests)...)
}

// take interprets one expression. Of each kind that our rules use, it reads the attributes that
// have an effect. Any other kind counts byte for byte, and so differs from all of our rules.
func (in *interpreter) take(e Attrs) {
	name := e.Get(unix.NFTA_EXPR_NAME).Text()
	data := e.Get(unix.NFTA_EXPR_DATA)
	switch name {
	case "payload":
		in.payload(data)
	case "meta":
		in.meta(data)
	case "ct":
		in.conntrack(data)
	case "fib":
		in.load(data.Get(unix.NFTA_FIB_DREG), wordLen, name, numbers(data, unix.NFTA_FIB_RESULT, unix.NFTA_FIB_FLAGS))
	case "rt":
		in.load(data.Get(unix.NFTA_RT_DREG), wordLen, name, numbers(data, unix.NFTA_RT_KEY))
	case "immediate":
		in.immediate(data)
	case "bitwise":
		in.bitwise(data)
	case "byteorder":
		in.byteorder(data)
	case "cmp":
		in.compare(data)
	case "range":
		in.between(data)
	case "lookup":
		in.lookup(data)
	default:
		in.statement(name, data)
	}
}

// numbers words some attributes. One that is missing counts as 0, which is the kernel's default.
func numbers(data Attrs, kinds ...uint16) string {
	var text []byte
	for _, kind := range kinds {
		text = strconv.AppendUint(text, data.Get(kind).Number(), 10)
		text = append(text, ',')
	}
	return string(text)
}

func (in *interpreter) load(register Attrs, size int, source ...string) {
	in.registers.store(register, value{source: strings.Join(source, " "), size: size})
}

func (in *interpreter) payload(data Attrs) {
	register := data.Get(unix.NFTA_PAYLOAD_DREG)
	if register == nil {
		in.act("set payload", string(data))
		return
	}
	in.registers.store(register, value{
		source: "header " + numbers(data, unix.NFTA_PAYLOAD_BASE),
		offset: int(data.Get(unix.NFTA_PAYLOAD_OFFSET).Number()),
		size:   int(data.Get(unix.NFTA_PAYLOAD_LEN).Number()),
	})
}

func (in *interpreter) meta(data Attrs) {
	key := numbers(data, unix.NFTA_META_KEY)
	if register := data.Get(unix.NFTA_META_SREG); register != nil {
		in.act("set meta", key, in.registers.describe(register, wordLen))
		return
	}
	size := wordLen
	names := []expr.MetaKey{expr.MetaKeyIIFNAME, expr.MetaKeyOIFNAME, metaInKind, metaOutKind}
	if slices.Contains(names, expr.MetaKey(data.Get(unix.NFTA_META_KEY).Number())) {
		size = unix.IFNAMSIZ
	}
	in.load(data.Get(unix.NFTA_META_DREG), size, "meta", key)
}

func (in *interpreter) conntrack(data Attrs) {
	register := data.Get(unix.NFTA_CT_DREG)
	if register == nil {
		in.act("set ct", string(data))
		return
	}
	key := data.Get(unix.NFTA_CT_KEY).Number()
	if key == unix.NFT_CT_DST_IP { // nft prefers this key, which is the same in a rule for IPv4.
		key = unix.NFT_CT_DST
	}
	// The direction is read as a number, since the library and the kernel give it different lengths.
	in.load(register, wordLen, "ct", strconv.FormatUint(key, 10), numbers(data, unix.NFTA_CT_DIRECTION))
}

func (in *interpreter) immediate(data Attrs) {
	if verdict := data.Get(unix.NFTA_IMMEDIATE_DATA).Get(unix.NFTA_DATA_VERDICT); verdict != nil {
		in.act("verdict", numbers(verdict, unix.NFTA_VERDICT_CODE), verdict.Get(unix.NFTA_VERDICT_CHAIN).Text())
		return
	}
	constant := data.data(unix.NFTA_IMMEDIATE_DATA)
	in.load(data.Get(unix.NFTA_IMMEDIATE_DREG), len(constant), strconv.Quote(constant))
}

func (in *interpreter) bitwise(data Attrs) {
	const operation, maskAndXor = 6, 0 // NFTA_BITWISE_OP, NFT_BITWISE_MASK_XOR
	if data.Get(operation).Number() != maskAndXor {
		in.act("bitwise", string(data))
		return
	}
	v := in.registers.value(data.Get(unix.NFTA_BITWISE_SREG), int(data.Get(unix.NFTA_BITWISE_LEN).Number()))
	if v.mask != "" {
		v = value{source: v.String(), size: v.size}
	}
	v.mask = data.data(unix.NFTA_BITWISE_MASK)
	v.xor = data.data(unix.NFTA_BITWISE_XOR)
	in.registers.store(data.Get(unix.NFTA_BITWISE_DREG), v)
}

func (in *interpreter) byteorder(data Attrs) {
	size := int(data.Get(unix.NFTA_BYTEORDER_LEN).Number())
	swapped := in.registers.describe(data.Get(unix.NFTA_BYTEORDER_SREG), size)
	in.load(data.Get(unix.NFTA_BYTEORDER_DREG), size, "swapped", numbers(data, unix.NFTA_BYTEORDER_SIZE), swapped)
}

func (in *interpreter) compare(data Attrs) {
	register := data.Get(unix.NFTA_CMP_SREG)
	operand := data.data(unix.NFTA_CMP_DATA)
	switch op := data.Get(unix.NFTA_CMP_OP).Number(); op {
	case unix.NFT_CMP_EQ:
		in.equal(in.registers.value(register, len(operand)), operand)
	case unix.NFT_CMP_NEQ:
		in.unequal(in.registers.value(register, len(operand)), operand)
	default:
		in.order(op, register, operand)
	}
}

// equal adds a test for each byte, so it does not matter how the bytes were grouped into loads.
func (in *interpreter) equal(v value, operand string) {
	for i := range len(operand) {
		mask, xor := v.bitsAt(i)
		wanted := operand[i] ^ xor
		if mask != 0 || wanted != 0 {
			in.test(step{"==", v.source, v.offset + i, string([]byte{mask}), string([]byte{wanted})})
		}
	}
}

// unequal adds one test, without the bytes at the end that the mask hides.
func (in *interpreter) unequal(v value, operand string) {
	masks := make([]byte, len(operand))
	unwanted := make([]byte, len(operand))
	size := 0
	for i := range len(operand) {
		mask, xor := v.bitsAt(i)
		masks[i] = mask
		unwanted[i] = operand[i] ^ xor
		if mask != 0 || unwanted[i] != 0 {
			size = i + 1
		}
	}
	in.test(step{"!=", v.source, v.offset, string(masks[:size]), string(unwanted[:size])})
}

// order adds a test such as NFT_CMP_GTE.
func (in *interpreter) order(op uint64, register Attrs, operand string) {
	verb := "order " + strconv.FormatUint(op, 10)
	in.test(step{verb: verb, subject: in.registers.describe(register, len(operand)), operand: operand})
}

func (in *interpreter) between(data Attrs) {
	register := data.Get(unix.NFTA_RANGE_SREG)
	first, last := data.data(unix.NFTA_RANGE_FROM_DATA), data.data(unix.NFTA_RANGE_TO_DATA)
	if data.Get(unix.NFTA_RANGE_OP).Number() == unix.NFT_RANGE_NEQ {
		in.test(step{verb: "outside", subject: in.registers.describe(register, len(first)), operand: first + last})
		return
	}
	in.order(unix.NFT_CMP_GTE, register, first)
	in.order(unix.NFT_CMP_LTE, register, last)
}

// set returns the wanted set of a name. Any other has no size, and its name alone tells a rule from ours.
func (in *interpreter) set(name Attrs) *Set {
	if set := in.sets[name.Text()]; set != nil {
		return set
	}
	return &Set{Name: name.Text()}
}

func (in *interpreter) lookup(data Attrs) {
	set := in.set(data.Get(unix.NFTA_LOOKUP_SET))
	key := in.registers.describe(data.Get(unix.NFTA_LOOKUP_SREG), int(set.Key.Bytes))
	in.test(step{verb: "lookup " + numbers(data, unix.NFTA_LOOKUP_FLAGS), subject: key, operand: set.Name})
	if register := data.Get(unix.NFTA_LOOKUP_DREG); register != nil {
		in.load(register, int(set.Value.Bytes), "map", set.Name, key)
	}
}

// statement interprets an expression that does something to the packet, or with it.
func (in *interpreter) statement(name string, data Attrs) {
	switch name {
	case "counter", "notrack":
		in.act(name)
	case "masq":
		in.act(name, numbers(data, unix.NFTA_MASQ_FLAGS, unix.NFTA_MASQ_REG_PROTO_MIN))
	case "nat":
		in.translate(data)
	case "reject":
		in.act(name, numbers(data, unix.NFTA_REJECT_TYPE, unix.NFTA_REJECT_ICMP_CODE))
	case "limit":
		rate := numbers(data, unix.NFTA_LIMIT_RATE, unix.NFTA_LIMIT_UNIT, unix.NFTA_LIMIT_BURST)
		in.act(name, rate, numbers(data, unix.NFTA_LIMIT_TYPE, unix.NFTA_LIMIT_FLAGS))
	case "log":
		in.act(name, numbers(data, unix.NFTA_LOG_LEVEL, unix.NFTA_LOG_FLAGS, unix.NFTA_LOG_GROUP), data.Get(unix.NFTA_LOG_PREFIX).Text())
	case "exthdr":
		const operation, source = 6, 7 // NFTA_EXTHDR_OP, NFTA_EXTHDR_SREG
		option := numbers(data, operation, unix.NFTA_EXTHDR_TYPE, unix.NFTA_EXTHDR_OFFSET, unix.NFTA_EXTHDR_LEN, unix.NFTA_EXTHDR_DREG)
		in.act(name, option, in.registers.describe(data.Get(source), wordLen))
	case "dynset":
		set := in.set(data.Get(unix.NFTA_DYNSET_SET_NAME))
		key := in.registers.describe(data.Get(unix.NFTA_DYNSET_SREG_KEY), int(set.Key.Bytes))
		inverted := data.Get(unix.NFTA_DYNSET_FLAGS).Number()&unix.NFT_DYNSET_F_INV != 0
		perElement := data.Get(unix.NFTA_DYNSET_EXPR).Get(unix.NFTA_EXPR_NAME).Text()
		in.act(name, set.Name, key, numbers(data, unix.NFTA_DYNSET_OP, unix.NFTA_DYNSET_TIMEOUT), strconv.FormatBool(inverted), perElement)
	default:
		in.act(name, string(data))
	}
}

func (in *interpreter) translate(data Attrs) {
	// The kernel sets these flags itself, from the registers that are given.
	const implied = unix.NF_NAT_RANGE_MAP_IPS | unix.NF_NAT_RANGE_PROTO_SPECIFIED
	flags := data.Get(unix.NFTA_NAT_FLAGS).Number() &^ implied
	addrLen := IPv6.AddrType().Bytes
	if data.Get(unix.NFTA_NAT_FAMILY).Number() == unix.NFPROTO_IPV4 {
		addrLen = IPv4.AddrType().Bytes
	}
	// A range without an end ends where it starts.
	span := func(start, end uint16, size int) string {
		first, last := data.Get(start), data.Get(end)
		if last == nil {
			last = first
		}
		return in.registers.describe(first, size) + "-" + in.registers.describe(last, size)
	}
	addrs := span(unix.NFTA_NAT_REG_ADDR_MIN, unix.NFTA_NAT_REG_ADDR_MAX, int(addrLen))
	ports := span(unix.NFTA_NAT_REG_PROTO_MIN, unix.NFTA_NAT_REG_PROTO_MAX, wordLen)
	in.act("nat", numbers(data, unix.NFTA_NAT_TYPE, unix.NFTA_NAT_FAMILY), strconv.FormatUint(flags, 10), addrs, ports)
}
