// Package ledger stores what the host has been asked for: networks, attachments and a few notes.
// Package desired derives from it what the host should look like. docs/records.md describes the
// files' contents, and v1.go has their format.
//
// # The layout
//
// The Store is a directory on a tmpfs, so it ends with the kernel state that it describes. Each
// path is changed only under the lock beside it. The caller takes that lock, except where the
// table says "its own".
//
//	attachments/KEY.json  Ready: finished attachments          host lock
//	pending/KEY.json      Pending: an ADD or DEL is under way  the attachment's lock
//	reattaching/KEY.json  copies of records being reattached   reattach.lock
//	networks/NAME.json    the latest Network of each name      host lock
//	hostlinks/LINK.json   host-side links and their leases     the network's lock, and the host lock
//	claims.json           what we must undo on the links       host lock
//	admin-chains.json     the operator's rules                 host lock
//	transit.json          the forwarding that stays closed     host lock
//	sysctls.json          the sysctls that we have changed     host lock
//	tasks/TAG             work is due after the host lock      made under the host lock, then its own
//	flows/TIME-PID.json   stale flows left for the helper      added with none; the folder is its own
//	flows/ADDRESS@TAG     a FlowMarker                         its own
//
// These are caches, and may be deleted at any time:
//
//	digest                the fast path's summary              host lock
//	guests/HASH.json      leases that have no record           guests/HASH.lock
//	firewalld.json        what firewalld last held             firewalld.lock
//	checked.json          when a CHECK's last repair began     check.lock
//	unstamped             commits that leave the digest true   its own
//	caller.json           the release of the calling Nomad     none
//	helper.pid            the helper that ended last           none
//
// A feature keeps its files in folders of its own. Those that must outlast a reboot go below
// Store.DurableDir.
//
// # Locks
//
// A lock is a flock on a file, so it ends with its process. The host lock is host.lock. An
// attachment's is locks/KEY, and a network's is locks/NAME. They are taken in the order reattach,
// attachment, check, network, host. firewalld's is never held together with the host's.
//
// Reading needs no lock, because a file is replaced by renaming. A lock that nobody holds also tells
// of a crash: a Pending record without one is that of a call which has died or failed.
//
// # Damage
//
// A record that cannot be read is an error that wraps ErrDamaged. Any other such file counts as
// missing.
package ledger
