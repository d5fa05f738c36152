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

// The two qdiscs that hold filters without queueing. A link can have only one of them.
const (
	clsact      = "clsact"
	ingressOnly = "ingress"
)

// listQdiscs returns the kind of each such qdisc, by the index of its link.
func listQdiscs() (map[int]string, error) {
	replies, err := rtnl.Request(unix.RTM_GETQDISC, unix.NLM_F_DUMP, &nl.TcMsg{})
	if err != nil && !errors.Is(err, unix.EOPNOTSUPP) {
		return nil, fmt.Errorf("list qdiscs: %w", err)
	}
	kinds := map[int]string{}
	for _, reply := range replies {
		if header := nl.DeserializeTcMsg(reply); header.Parent == netlink.HANDLE_INGRESS {
			kinds[int(header.Ifindex)] = nlsock.AttrsOf(reply, nl.SizeofTcMsg).Text(nl.TCA_KIND)
		}
	}
	return kinds, nil
}

func qdiscHeader(index int) *nl.TcMsg {
	return &nl.TcMsg{Ifindex: int32(index), Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_INGRESS}
}

// addClsact adds nothing if the link has either kind of qdisc.
func addClsact(index int) (added bool, err error) {
	_, err = rtnl.Request(unix.RTM_NEWQDISC, unix.NLM_F_ACK|unix.NLM_F_CREATE|unix.NLM_F_EXCL, qdiscHeader(index), kindAttr(clsact))
	switch {
	case err == nil:
		return true, nil
	case errors.Is(err, unix.EEXIST):
		return false, nil
	case errors.Is(err, unix.ENOENT), errors.Is(err, unix.EOPNOTSUPP):
		return false, ErrUnsupported
	}
	return false, fmt.Errorf("add a clsact qdisc: %w", err)
}

// deleteQdisc deletes either kind, with its filters.
func deleteQdisc(index int) error {
	if _, err := rtnl.Request(unix.RTM_DELQDISC, unix.NLM_F_ACK, qdiscHeader(index)); err != nil {
		return fmt.Errorf("delete a qdisc: %w", err)
	}
	return nil
}
