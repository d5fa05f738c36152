package reconcile

import (
	"context"
	"fmt"

	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/linux/rtnl"
)

// stamp identifies a state of the whole ruleset, other programs' rules included.
type stamp struct {
	valid bool
	// generation counts nftables transactions, those of iptables-nft included.
	generation uint32
	// iptables changes with the variant of iptables, and with the size of each legacy table.
	iptables uint64
}

const stampFormat = "%d-%d-%x"

// String is empty for a stamp that is not valid.
func (s stamp) String() string {
	if !s.valid {
		return ""
	}
	return fmt.Sprintf(stampFormat, rtnl.HostInode(), s.generation, s.iptables)
}

// after returns the stamp that so many further nftables transactions lead to.
func (s stamp) after(commits uint32) stamp {
	s.generation += commits
	return s
}

func (h *Host) readStamp(ctx context.Context) stamp {
	generation, nftErr := h.nft.Generation()
	tables, iptablesErr := h.stamper.Stamp(ctx)
	valid := (nftErr == nil || nft.Absent(nftErr)) && iptablesErr == nil
	return stamp{valid, generation, tables}
}
