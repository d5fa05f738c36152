package nfttest

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nft"
)

// format prints a value of some field.
type format func([]byte) string

func hexadecimal(data []byte) string { return fmt.Sprintf("%#x", data) }
func decimal(data []byte) string     { return strconv.FormatUint(nft.Attrs(data).Number(), 10) }
func mac(data []byte) string         { return net.HardwareAddr(data).String() }
func native(data []byte) string      { return fmt.Sprintf("%#x", binary.NativeEndian.Uint32(data)) }

func address(data []byte) string {
	if addr, ok := netip.AddrFromSlice(data); ok {
		return addr.String()
	}
	return hexadecimal(data) + "*"
}

func linkName(data []byte) string {
	if name, _, whole := bytes.Cut(data, []byte{0}); whole {
		return string(name)
	}
	return string(data) + "*"
}

// named prints the names of the values that have one.
func named(otherwise format, names map[string]string) format {
	return func(data []byte) string {
		if name, known := names[otherwise(data)]; known {
			return name
		}
		return otherwise(data)
	}
}

// flags prints the names of the bits that are set, which are given from the lowest on.
func flags(names ...string) format {
	return func(data []byte) string {
		var set []string
		for i, name := range names {
			if binary.NativeEndian.Uint32(data)&(1<<i) != 0 {
				set = append(set, name)
			}
		}
		return strings.Join(set, ",")
	}
}

var protocol = named(decimal, map[string]string{"6": "tcp", "17": "udp", "58": "icmpv6", "132": "sctp"})

// field is something that a rule has loaded.
type field struct {
	name   string
	format format
	// mask has been applied to it, unless it is nil.
	mask []byte
}

var metaFields = map[expr.MetaKey]field{
	expr.MetaKeyNFPROTO:  {name: "nfproto", format: named(decimal, map[string]string{"2": "ipv4", "10": "ipv6"})},
	expr.MetaKeyL4PROTO:  {name: "l4proto", format: protocol},
	expr.MetaKeyIIFNAME:  {name: "iifname", format: linkName},
	expr.MetaKeyOIFNAME:  {name: "oifname", format: linkName},
	expr.MetaKeyMARK:     {name: "mark", format: native},
	expr.MetaKeyPRIORITY: {name: "priority", format: native},
	expr.MetaKeyPKTTYPE:  {name: "pkttype", format: named(decimal, map[string]string{"1": "broadcast", "2": "multicast"})},
	26:                   {name: "iifkind", format: linkName},
	27:                   {name: "oifkind", format: linkName},
}

var conntrackFields = map[expr.CtKey]field{
	expr.CtKeySTATE:     {name: "ct state", format: flags("invalid", "established", "related", "new", "", "", "untracked")},
	expr.CtKeySTATUS:    {name: "ct status", format: flags("expected", "seen-reply", "assured", "confirmed", "snat", "dnat")},
	expr.CtKeyDIRECTION: {name: "ct direction", format: named(decimal, map[string]string{"0": "original", "1": "reply"})},
	expr.CtKeyMARK:      {name: "ct mark", format: native},
	unix.NFT_CT_SRC_IP:  {name: "ct original saddr", format: address},
	unix.NFT_CT_DST_IP:  {name: "ct original daddr", format: address},
	expr.CtKeyDST:       {name: "ct original daddr", format: address},
}

type headerPart struct {
	base        expr.PayloadBase
	offset, len uint32
}

var headerFields = map[headerPart]field{
	{expr.PayloadBaseLLHeader, 0, 6}:         {name: "ether daddr", format: mac},
	{expr.PayloadBaseLLHeader, 6, 6}:         {name: "ether saddr", format: mac},
	{expr.PayloadBaseLLHeader, 12, 2}:        {name: "ether type", format: named(hexadecimal, etherTypes)},
	{expr.PayloadBaseNetworkHeader, 12, 4}:   {name: "saddr", format: address},
	{expr.PayloadBaseNetworkHeader, 16, 4}:   {name: "daddr", format: address},
	{expr.PayloadBaseNetworkHeader, 8, 16}:   {name: "saddr", format: address},
	{expr.PayloadBaseNetworkHeader, 24, 16}:  {name: "daddr", format: address},
	{expr.PayloadBaseNetworkHeader, 7, 1}:    {name: "hoplimit", format: decimal},
	{expr.PayloadBaseNetworkHeader, 14, 4}:   {name: "arp saddr", format: address},
	{expr.PayloadBaseTransportHeader, 0, 1}:  {name: "type", format: decimal},
	{expr.PayloadBaseTransportHeader, 0, 2}:  {name: "sport", format: decimal},
	{expr.PayloadBaseTransportHeader, 2, 2}:  {name: "dport", format: decimal},
	{expr.PayloadBaseTransportHeader, 12, 3}: {name: "vni", format: decimal},
	{expr.PayloadBaseTransportHeader, 13, 1}: {name: "tcp flags", format: hexadecimal},
}

var etherTypes = map[string]string{"0x0800": "ip", "0x0806": "arp", "0x86dd": "ip6"}

func headerField(e *expr.Payload) field {
	if f, known := headerFields[headerPart{e.Base, e.Offset, e.Len}]; known {
		return f
	}
	header := [...]string{"link", "network", "transport"}[e.Base]
	return field{name: fmt.Sprintf("%s[%d:%d]", header, e.Offset, e.Offset+e.Len), format: hexadecimal}
}

func routeField(e *expr.Fib) field {
	name := "fib daddr"
	if e.FlagSADDR {
		name = "fib saddr"
	}
	if e.FlagIIF {
		name += " . iif"
	}
	if e.ResultADDRTYPE {
		return field{name: name + " type", format: named(native, map[string]string{native(nft.Native(unix.RTN_LOCAL)): "local"})}
	}
	return field{name: name + " oif", format: named(native, map[string]string{"0x0": "missing"})}
}
