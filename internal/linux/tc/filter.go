package tc

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nlsock"
	"nomad-bridge-cni/internal/linux/rtnl"
)

// direction is the parent under which clsact keeps a direction's filters.
type direction uint32

const (
	ingress direction = netlink.HANDLE_MIN_INGRESS
	egress  direction = netlink.HANDLE_MIN_EGRESS
)

const classifier = "bpf"

// everyProtocol is ETH_P_ALL, in the byte order that a filter's header has it in.
var everyProtocol = nl.NativeEndian().Uint16(nl.BEUint16Attr(unix.ETH_P_ALL))

// The parts of the handle by which a filter of ours is known. Its last byte is the purpose.
const (
	handleOurs     = 0x6e620000
	handleOursBits = 0xffff0000
	// handleOwnsQdisc says that we have added the link's qdisc. Nothing else in the kernel could.
	handleOwnsQdisc = 1 << 9
	// handleEgress is needed since a plain ingress qdisc lists its filters under both directions.
	handleEgress = 1 << 8
)

func handleOf(purpose Purpose, d direction, ownsQdisc bool) uint32 {
	handle := handleOurs | uint32(purpose)
	if d == egress {
		handle |= handleEgress
	}
	if ownsQdisc {
		handle |= handleOwnsQdisc
	}
	return handle
}

// filter is one filter in the kernel, of any program.
type filter struct {
	direction direction
	priority  uint16
	handle    uint32
	// likeOurs says that it has our classifier and protocol.
	likeOurs bool
	// program is empty unless it is classic BPF that gives its own verdicts.
	program Program
}

func (f filter) ours() bool { return f.likeOurs && f.handle&handleOursBits == handleOurs }

func (f filter) ownsQdisc() bool { return f.ours() && f.handle&handleOwnsQdisc != 0 }

func (f filter) isFor(purpose Purpose) bool {
	return f.ours() && f.handle&^handleOwnsQdisc == handleOf(purpose, f.direction, false)
}

func listFilters(index int, d direction) (filters []filter, err error) {
	replies, err := rtnl.Request(unix.RTM_GETTFILTER, unix.NLM_F_DUMP, &nl.TcMsg{Ifindex: int32(index), Parent: uint32(d)})
	if errors.Is(err, unix.EOPNOTSUPP) {
		return nil, nil // The kernel has no classifiers at all.
	}
	for _, reply := range replies {
		f := parseFilter(reply, d)
		headsItsPriority := f.handle == 0 // The filters themselves follow.
		if !headsItsPriority {
			filters = append(filters, f)
		}
	}
	return filters, err
}

func parseFilter(reply []byte, d direction) filter {
	header := nl.DeserializeTcMsg(reply)
	attrs := nlsock.AttrsOf(reply, nl.SizeofTcMsg)
	f := filter{direction: d, priority: uint16(header.Info >> 16), handle: header.Handle}
	f.likeOurs = attrs.Text(nl.TCA_KIND) == classifier && uint16(header.Info) == everyProtocol
	options := attrs.Nested(nl.TCA_OPTIONS)
	if f.likeOurs && options.Uint32(nl.TCA_BPF_FLAGS)&nl.TCA_BPF_FLAG_ACT_DIRECT != 0 {
		f.program = Program(options.Get(nl.TCA_BPF_OPS))
	}
	return f
}

func (f filter) header(index int) *nl.TcMsg {
	info := uint32(f.priority)<<16 | uint32(everyProtocol)
	return &nl.TcMsg{Ifindex: int32(index), Handle: f.handle, Parent: uint32(f.direction), Info: info}
}

func kindAttr(kind string) *nl.RtAttr { return nl.NewRtAttr(nl.TCA_KIND, nl.ZeroTerminated(kind)) }

// write adds the filter, or replaces the one with its handle.
func (f filter) write(index int) error {
	options := nl.NewRtAttr(nl.TCA_OPTIONS, nil)
	options.AddRtAttr(nl.TCA_BPF_OPS_LEN, nl.Uint16Attr(uint16(len(f.program)/instructionSize)))
	options.AddRtAttr(nl.TCA_BPF_OPS, []byte(f.program))
	options.AddRtAttr(nl.TCA_BPF_FLAGS, nl.Uint32Attr(nl.TCA_BPF_FLAG_ACT_DIRECT))
	_, err := rtnl.Request(unix.RTM_NEWTFILTER, unix.NLM_F_ACK|unix.NLM_F_CREATE, f.header(index), kindAttr(classifier), options)
	switch {
	case errors.Is(err, unix.ENOENT):
		return ErrUnsupported
	case err != nil:
		return fmt.Errorf("add a tc filter: %w", err)
	}
	return nil
}

func (f filter) delete(index int) error {
	_, err := rtnl.Request(unix.RTM_DELTFILTER, unix.NLM_F_ACK, f.header(index), kindAttr(classifier))
	if err != nil {
		return fmt.Errorf("delete a tc filter: %w", err)
	}
	return nil
}
