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
package reconcile
