// Package detach undoes an attachment by its record, whoever asks: its own DEL, a failed ADD, or a
// later call that finds it unfinished or dead.
//
// A teardown goes in this order, so that an address is never free while something still leads to it:
//
//  1. The ports close, and the record is marked as being removed.
//  2. The features finish with the address. Its stale UDP flows go meanwhile, or later from the backlog.
//  3. The delegates get their DEL, and the links and leases that they leave are removed.
//  4. The record goes, with whatever it was the last to need.
//
// If a step fails, the record stays, and a later call tries again. By then another container may
// have the address, so every step that goes by the address alone asks the ledger for successors.
//
// The host's own links to macvlan and ipvlan containers last as long as any such container does.
// Making them is in this package too, since it shares its files and its lock with their removal.
package detach
