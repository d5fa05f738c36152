package duty

import (
	"encoding/binary"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/host/firewall/nftables"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/linux/nlsock"
)

// transaction follows the events of one nftables commit, which end with its generation.
type transaction struct{ matters bool }

func (t *transaction) changes(m syscall.NetlinkMessage) (changes Changes, matter bool) {
	const header = 4 // struct nfgenmsg, which begins with the family
	if m.Header.Type>>8 != unix.NFNL_SUBSYS_NFTABLES || len(m.Data) < header {
		return changes, false
	}
	if m.Header.Type&0xff == unix.NFT_MSG_NEWGEN {
		id := nlsock.AttrsOf(m.Data, header).Get(unix.NFTA_GEN_ID)
		matter = t.matters && len(id) == 4
		t.matters = false
		if matter {
			changes.Generation = binary.BigEndian.Uint32(id)
		}
		return changes, matter
	}
	attrs := nlsock.AttrsOf(m.Data, header)
	if isAboutTimedElement(m.Header.Type&0xff, attrs) {
		return changes, false
	}
	// Every kind of object names its table in the same attribute.
	t.matters = t.matters || bearsOnOurs(m.Data[0], attrs.Text(unix.NFTA_TABLE_NAME))
	return changes, false
}

// isAboutTimedElement reports whether an event tells of a set element that expires. No comparison looks
// at those. The kernel sends one event for each element.
func isAboutTimedElement(kind uint16, attrs nlsock.Attrs) bool {
	if kind != unix.NFT_MSG_NEWSETELEM && kind != unix.NFT_MSG_DELSETELEM {
		return false
	}
	element := attrs.Nested(unix.NFTA_SET_ELEM_LIST_ELEMENTS).Nested(unix.NFTA_LIST_ELEM)
	return element.Get(unix.NFTA_SET_ELEM_EXPIRATION) != nil
}

// lostTransactions takes every transaction so far for one that matters. The kernel sends an event for each
// element, so one of our own overflows the queue when it writes very many.
func lostTransactions() Changes {
	var conn nft.Conn
	defer conn.Close()
	generation, err := conn.Generation()
	return Changes{Generation: generation, Lost: err != nil}
}

// bearsOnOurs reports whether a table is ours, one of iptables-nft, or firewalld's, which
// every reload replaces.
func bearsOnOurs(family uint8, table string) bool {
	if family == unix.NFPROTO_IPV4 || family == unix.NFPROTO_IPV6 {
		if slices.Contains([]string{"filter", "nat", "mangle", "raw"}, table) {
			return true
		}
	}
	return strings.HasPrefix(table, nftables.TableName) || strings.HasPrefix(table, "firewalld")
}
