package xfrm

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nlsock"
	"nomad-bridge-cni/internal/model"
)

// Path is the way that a packet takes through the host.
type Path netlink.Dir

const (
	// Delivered packets are for the host itself. They meet a block after netfilter's input hook.
	Delivered = Path(netlink.XFRM_DIR_IN)
	// Forwarded packets meet a block once they have a route, before netfilter's forward hook.
	Forwarded = Path(netlink.XFRM_DIR_FWD)
)

// Block drops the packets on a path that come from a subnet, and have none of some bits in their mark.
type Block struct {
	From netip.Prefix
	Path Path
	Bits uint32
}

// priority tells our blocks from other programs'. It comes before those that IPsec daemons choose.
const priority = 110

// ErrUnsupported says that the kernel cannot have blocks.
var ErrUnsupported = errors.New("the kernel lacks the netlink interface to xfrm (the module xfrm_user)")

// Blocks returns ours. A kernel that cannot have any has none.
func Blocks() (blocks []Block, err error) {
	socket, err := nlsock.Open(unix.NETLINK_XFRM)
	if errors.Is(err, unix.EPROTONOSUPPORT) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	defer socket.Close()
	replies, err := socket.Request(nl.XFRM_MSG_GETPOLICY, unix.NLM_F_DUMP, nl.NewIfInfomsg(unix.AF_UNSPEC))
	if err != nil {
		return nil, fmt.Errorf("list xfrm's blocks: %w", err)
	}
	for _, reply := range replies {
		if block, ours := parseBlock(reply); ours {
			blocks = append(blocks, block)
		}
	}
	return blocks, nil
}

// parseBlock is needed since the netlink library takes a subnet such as fd00:1::/64 for one of IPv4.
func parseBlock(reply []byte) (block Block, ours bool) {
	entry := nl.DeserializeXfrmUserpolicyInfo(reply)
	mark := nlsock.AttrsOf(reply, entry.Len()).Get(nl.XFRMA_MARK)
	if entry.Priority != priority || entry.Action != uint8(netlink.XFRM_POLICY_BLOCK) || len(mark) != nl.SizeofXfrmMark {
		return block, false
	}
	source := netip.AddrFrom16(entry.Sel.Saddr)
	if entry.Sel.Family == unix.AF_INET {
		source = netip.AddrFrom4([4]byte(entry.Sel.Saddr[:]))
	}
	match := nl.DeserializeXfrmMark(mark)
	block = Block{From: netip.PrefixFrom(source, int(entry.Sel.PrefixlenS)), Path: Path(entry.Dir), Bits: match.Mask}
	return block, match.Value == 0
}

// Add adds the block.
func (b Block) Add() error { return b.explain(netlink.XfrmPolicyUpdate(b.entry())) }

// Delete deletes it.
func (b Block) Delete() error { return b.explain(netlink.XfrmPolicyDel(b.entry())) }

func (b Block) explain(err error) error {
	if errors.Is(err, unix.EPROTONOSUPPORT) {
		err = ErrUnsupported
	}
	if err != nil {
		return fmt.Errorf("change the xfrm block of %s: %w", b.From, err)
	}
	return nil
}

func (b Block) entry() *netlink.XfrmPolicy {
	anywhere := netip.PrefixFrom(b.From.Addr(), 0).Masked()
	return &netlink.XfrmPolicy{
		Src: model.IPNet(b.From), Dst: model.IPNet(anywhere), Dir: netlink.Dir(b.Path),
		Priority: priority, Action: netlink.XFRM_POLICY_BLOCK, Mark: &netlink.XfrmMark{Mask: b.Bits},
	}
}
