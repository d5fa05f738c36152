// Package desired works out what the host should look like. It does no I/O.
//
// A Snapshot is the ledger's contents at one moment, and Facts are what a transaction has seen of
// the host. Of turns the two into a State, which nothing changes afterwards. ADD, CHECK, DEL,
// `repair` and `doctor` all go by that one function.
//
// The Check methods of a Snapshot are the pure halves of the guards that a transaction validates.
package desired
