// Package reconcile is the one way to change the ledger and the host: a transaction.
//
// Host.Update takes some Edits, such as "store this record", and goes through these steps:
//
//  1. Take the host lock.                                        transaction.go
//  2. Read the ledger, and apply the edits to it in memory.      contents.go, edits.go, tidy.go
//  3. Validate the result against all other containers.          validate.go
//  4. Write the files that have changed.                         store.go
//  5. Work out the desired state, and make the host match it.    observe.go, converge.go
//  6. Release the lock, and do the work that is too slow for it. later.go
//
// Steps 2 and 5 read every record and every rule, which does not scale to each call. So they leave
// a digest, and a later call that finds the host unchanged takes the fast path in fastpath.go: it
// reads a sample of the ledger, and writes only the difference that its edits make.
//
// The package knows no feature. feature.go has the interfaces by which one takes part.
//
// Locks are taken in the order attachment, network, host. Nothing slow or foreign runs under the
// host lock: no delegate, no call to firewalld, and no walk of /proc or of the connection table.
//
// # The digest
//
// The digest has each attachment's addresses and ports, the shared links' indexes, the number of owners of
// each set element, and a stamp of the ruleset (stamp.go). The stamp is the kernel's count of nftables
// transactions, the variant of iptables, and for the legacy variant the size and layout of each table.
//
// While stamp and links match, a transaction works out the desired state of its sample with and without
// its edits. If the shared half is the same, it changes only set elements or its own iptables chain, and then
// checks that the count has risen by just its own transactions, or those of the stock portmap plugin.
//
// So everything is compared after any other program's change to the ruleset, after each change of ports under
// legacy iptables, and for a container that has rules of its own. A legacy rule that is replaced by another of
// the same size escapes the stamp, which is why CHECK and `repair` never rely on it.
//
// # Other writers
//
// The stock plugins and Docker ignore our locks. So after a change a full comparison looks again, and only
// a round that finds nothing to change leaves a stamp.
//
// A transaction that has work for after the lock leaves a note in the ledger, and holds a lock on it until
// the work is done. A call that finds such a note unlocked compares everything, and so takes the work over.
// That work includes the rules that only a stock plugin can write, and firewalld, which is asked only if
// it has reloaded or should hold something else than last time, and for CHECK and `repair`.
package reconcile
