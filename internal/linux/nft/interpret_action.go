package nft

import (
	"strconv"

	"golang.org/x/sys/unix"
)

// statement interprets an expression that does something to the packet, or with it.
func (in *interpreter) statement(name string, data Attrs) {
	switch name {
	case "counter", "notrack":
		in.act(name)
	case "masq":
		ports := in.span(data, unix.NFTA_MASQ_REG_PROTO_MIN, unix.NFTA_MASQ_REG_PROTO_MAX, wordLen)
		in.act(name, numbers(data, unix.NFTA_MASQ_FLAGS), ports)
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
	addrs := in.span(data, unix.NFTA_NAT_REG_ADDR_MIN, unix.NFTA_NAT_REG_ADDR_MAX, int(addrLen))
	ports := in.span(data, unix.NFTA_NAT_REG_PROTO_MIN, unix.NFTA_NAT_REG_PROTO_MAX, wordLen)
	in.act("nat", numbers(data, unix.NFTA_NAT_TYPE, unix.NFTA_NAT_FAMILY), strconv.FormatUint(flags, 10), addrs, ports)
}

// span words the range between two registers. A range without an end ends where it starts.
func (in *interpreter) span(data Attrs, start, end uint16, size int) string {
	first := data.Get(start)
	last := data.Get(end)
	if last == nil {
		last = first
	}
	return in.registers.describe(first, size) + "-" + in.registers.describe(last, size)
}
