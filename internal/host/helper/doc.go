// Package helper lets a call end before the kernel has finished with its work.
//
// Whoever deletes a link, or is the last to close a socket through which nftables
// elements were deleted, waits for an RCU grace period although the link or element is
// already gone. Finding stale UDP flows takes a walk of the whole conntrack table. Each
// takes longer than all the rest of a call, so a copy of this program does them, and ends
// a moment after the call.
//
// Nothing depends on that process. The call checks that a link is gone and otherwise
// deletes it itself, and stale flows stay in the ledger until someone has deleted them.
// However late it runs, it spares the next owner of an address: see ledger.FlowMarker.
package helper
