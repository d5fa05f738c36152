package nft

import (
	"slices"
	"strconv"
	"strings"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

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
	case "socket":
		const key, register = 1, 2 // NFTA_SOCKET_KEY, NFTA_SOCKET_DREG
		in.load(data.Get(register), wordLen, name, numbers(data, key))
	case "numgen":
		in.load(data.Get(unix.NFTA_NG_DREG), wordLen, name, numbers(data, unix.NFTA_NG_TYPE, unix.NFTA_NG_MODULUS, unix.NFTA_NG_OFFSET))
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
	key := data.Get(unix.NFTA_CT_KEY).Number()
	size := wordLen
	switch key {
	case unix.NFT_CT_DST_IP: // nft prefers this key, which is the same in a rule for IPv4.
		key = unix.NFT_CT_DST
	case unix.NFT_CT_SRC_IP6, unix.NFT_CT_DST_IP6, unix.NFT_CT_LABELS:
		size = unix.NFT_REG_SIZE
	}
	if register := data.Get(unix.NFTA_CT_SREG); register != nil {
		in.act("set ct", strconv.FormatUint(key, 10), in.registers.describe(register, size))
		return
	}
	in.load(data.Get(unix.NFTA_CT_DREG), size, "ct", strconv.FormatUint(key, 10), numbers(data, unix.NFTA_CT_DIRECTION))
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
