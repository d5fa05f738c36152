package trace

import (
	"encoding/binary"
	"net"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nft"
)

// meta returns what a meta expression loads. Like the other functions in this file, it returns
// the bytes as the kernel would put them in a register, or nil if they are unknown.
func (p Packet) meta(key expr.MetaKey) []byte {
	var family byte = unix.NFPROTO_IPV4
	var ether uint16 = unix.ETH_P_IP
	link := p.In
	if key == expr.MetaKeyOIF || key == expr.MetaKeyOIFNAME {
		link = p.Out
	}
	if p.IPv6 {
		family, ether = unix.NFPROTO_IPV6, unix.ETH_P_IPV6
	}
	switch {
	case p.FromHost && key == expr.MetaKeyIIFNAME:
		return make([]byte, unix.IFNAMSIZ)
	case p.FromHost && key == expr.MetaKeyIIF:
		return make([]byte, unix.NFT_REG32_SIZE)
	}
	switch key {
	case expr.MetaKeyNFPROTO:
		return []byte{family}
	case expr.MetaKeyPROTOCOL:
		return binary.BigEndian.AppendUint16(nil, ether)
	case expr.MetaKeyL4PROTO:
		number, _ := p.protocol()
		return []byte{number}
	case expr.MetaKeyMARK:
		return p.Mark.bytes()
	case expr.MetaKeyIIFNAME, expr.MetaKeyOIFNAME:
		if link != "" {
			return append([]byte(link), make([]byte, unix.IFNAMSIZ-len(link))...)
		}
	case expr.MetaKeyIIF, expr.MetaKeyOIF:
		if device, err := net.InterfaceByName(link); err == nil {
			return binary.NativeEndian.AppendUint32(nil, uint32(device.Index))
		}
	default:
	}
	return nil
}

// route returns what a fib expression loads. It knows only whether the source or the destination is the host.
func (p Packet) route(e *expr.Fib) []byte {
	local := (p.ToHost && e.FlagDADDR) || (p.FromHost && e.FlagSADDR)
	asksForType := e.ResultADDRTYPE && !e.FlagIIF && !e.FlagOIF
	if local && asksForType {
		return binary.NativeEndian.AppendUint32(nil, unix.RTN_LOCAL)
	}
	return nil
}

func (p Packet) originalPort() []byte {
	if p.hostPort == 0 {
		return nil
	}
	return binary.BigEndian.AppendUint16(nil, p.hostPort)
}

// connection returns what a ct expression loads.
func (p Packet) connection(key expr.CtKey) []byte {
	switch {
	case key == expr.CtKeyMARK:
		return p.ConnMark.bytes()
	case key == expr.CtKeyDIRECTION && p.reply:
		return []byte{1}
	case key == expr.CtKeyDIRECTION:
		return []byte{0}
	case key == expr.CtKeySTATE && p.reply:
		return binary.NativeEndian.AppendUint32(nil, expr.CtStateBitESTABLISHED)
	case key == expr.CtKeySTATE && p.Untracked:
		return binary.NativeEndian.AppendUint32(nil, expr.CtStateBitUNTRACKED)
	case key == expr.CtKeySTATE:
		return binary.NativeEndian.AppendUint32(nil, expr.CtStateBitNEW)
	case key == expr.CtKeySTATUS && p.wasMasqueraded():
		return binary.NativeEndian.AppendUint32(nil, nft.StatusDNAT|nft.StatusSNAT)
	case key == expr.CtKeySTATUS && p.Mapped:
		return binary.NativeEndian.AppendUint32(nil, nft.StatusDNAT)
	case key == expr.CtKeySTATUS:
		return make([]byte, 4)
	}
	return nil
}

// header returns the bytes that e loads, if they lie within one known field.
func (p Packet) header(e *expr.Payload) []byte {
	number, _ := p.protocol()
	protocol := []byte{number}
	// The fields are keyed by their offset in the header.
	var fields map[uint32][]byte
	switch {
	case e.Base == expr.PayloadBaseTransportHeader && p.Protocol == "":
		fields = map[uint32][]byte{0: {p.echoType()}}
	case e.Base == expr.PayloadBaseTransportHeader && p.Port != 0:
		fields = map[uint32][]byte{2: binary.BigEndian.AppendUint16(nil, p.Port)}
	case e.Base == expr.PayloadBaseNetworkHeader && p.IPv6:
		fields = map[uint32][]byte{6: protocol, 8: p.Src.AsSlice(), 24: p.Dst.AsSlice()}
	case e.Base == expr.PayloadBaseNetworkHeader:
		fields = map[uint32][]byte{9: protocol, 12: p.Src.AsSlice(), 16: p.Dst.AsSlice()}
	}
	if field := fields[e.Offset]; int(e.Len) <= len(field) {
		return field[:e.Len]
	}
	return nil
}
