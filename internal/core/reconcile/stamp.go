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
	// unstamped counts those of them that changed nothing that is compared. See ledger.Store.CommitUnstamped.
	unstamped uint32
	// iptables changes with the variant of iptables, and with the size of each legacy table.
	iptables uint64
}

const stampFormat = "%d-%d-%x-%d"

// String is empty for a stamp that is not valid.
func (s stamp) String() string {
	if !s.valid {
		return ""
	}
	return fmt.Sprintf(stampFormat, rtnl.HostInode(), s.generation, s.iptables, s.unstamped)
}

// parseStamp is the reverse of String. A stamp from another network namespace is not valid.
func parseStamp(text string) (s stamp) {
	var inode uint64
	_, err := fmt.Sscanf(text, stampFormat, &inode, &s.generation, &s.iptables, &s.unstamped)
	s.valid = err == nil && inode == rtnl.HostInode()
	return s
}

// same reports whether both are known to stand for the same rules.
func (s stamp) same(other stamp) bool {
	return s.valid && other.valid && s.iptables == other.iptables && s.generation-s.unstamped == other.generation-other.unstamped
}

// after returns the stamp that so many further nftables transactions lead to.
func (s stamp) after(commits uint32) stamp {
	s.generation += commits
	return s
}

func (h *Host) readStamp(ctx context.Context) stamp {
	generation, unstamped, nftErr := h.Store.WithUnstamped(ctx, h.nft.Generation)
	tables, iptablesErr := h.stamper.Stamp(ctx)
	valid := (nftErr == nil || nft.Absent(nftErr)) && iptablesErr == nil
	return stamp{valid, generation, unstamped, tables}
}
