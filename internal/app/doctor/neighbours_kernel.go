package doctor

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/model"
)

// neighbourTable is the kernel's neighbour table of one family.
type neighbourTable struct {
	family model.Family
	// entries counts those of all namespaces that are held against limit.
	entries int
	// Above softLimit (gc_thresh2) the kernel evicts entries that are not in use. At limit
	// (gc_thresh3) it drops packets for new neighbours, if there is nothing to evict.
	softLimit, limit int
	// overflows counts such drops since boot.
	overflows uint64
}

// The attributes of a reply to RTM_GETNEIGHTBL, and places in their values.
const (
	attrSoftLimit = 3 // NDTA_THRESH2
	attrLimit     = 4 // NDTA_THRESH3
	attrConfig    = 5 // NDTA_CONFIG
	attrStats     = 7 // NDTA_STATS

	entriesOffset   = 4  // ndt_config.ndtc_entries
	overflowsOffset = 80 // ndt_stats.ndts_table_fulls
)

// neighbourTableHeader is the kernel's ndtmsg.
type neighbourTableHeader struct{ family uint8 }

func (neighbourTableHeader) Len() int { return 4 }

func (h neighbourTableHeader) Serialize() []byte { return []byte{h.family, 0, 0, 0} }

// readNeighbourTable asks over netlink, since /proc shows a table only in the machine's first
// namespace. found is false if the kernel lacks the family.
func readNeighbourTable(family model.Family) (t neighbourTable, found bool, err error) {
	header := neighbourTableHeader{unix.AF_INET}
	if family == model.IPv6 {
		header = neighbourTableHeader{unix.AF_INET6}
	}
	request := nl.NewNetlinkRequest(unix.RTM_GETNEIGHTBL, unix.NLM_F_DUMP)
	request.AddData(header)
	replies, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWNEIGHTBL)
	if err != nil || len(replies) == 0 {
		return t, false, err
	}
	// The first reply is about the table, and the others are about links.
	t, err = parseNeighbourTable(replies[0][header.Len():])
	if err != nil {
		return t, false, err
	}
	exempt, err := countExempt(int(header.family))
	t.family = family
	t.entries = max(t.entries-exempt, 0)
	return t, err == nil, err
}

func parseNeighbourTable(reply []byte) (t neighbourTable, err error) {
	attrs, err := nl.ParseRouteAttrAsMap(reply)
	if err != nil {
		return t, fmt.Errorf("parse the kernel's reply: %w", err)
	}
	softLimit, limit := attrs[attrSoftLimit].Value, attrs[attrLimit].Value
	config, stats := attrs[attrConfig].Value, attrs[attrStats].Value
	complete := len(softLimit) == 4 && len(limit) == 4 && len(config) >= entriesOffset+4 && len(stats) >= overflowsOffset+8
	if !complete {
		return t, errors.New("the kernel's reply lacks the table's size or limits")
	}
	return neighbourTable{
		entries:   int(binary.NativeEndian.Uint32(config[entriesOffset:])),
		softLimit: int(binary.NativeEndian.Uint32(softLimit)),
		limit:     int(binary.NativeEndian.Uint32(limit)),
		overflows: binary.NativeEndian.Uint64(stats[overflowsOffset:]),
	}, nil
}

// countExempt counts the host's entries that the kernel does not hold against the limit:
// permanent ones, which programs add for themselves, and those of a routing daemon.
func countExempt(family int) (count int, err error) {
	entries, err := netlink.NeighList(0, family)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return 0, err
	}
	for _, entry := range entries {
		if entry.State&netlink.NUD_PERMANENT != 0 || entry.Flags&netlink.NTF_EXT_LEARNED != 0 {
			count++
		}
	}
	return count, nil
}
