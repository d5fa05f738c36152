// Package pool shares address ranges between nodes through a store that offers
// check-and-set on single variables, and nothing more.
//
// It assumes that any write may fail and still be applied, at once or much later,
// and that any read may be out of date. Four rules give each address one owner:
//
//  1. An address's owner is written in one place only: its block.
//  2. Every write is a check-and-set, and no variable is ever deleted. So once a
//     variable has been written, all older writes to it are void for good.
//  3. Only a write that is known to have succeeded proves anything.
//  4. A node notes each block in its journal before it writes there. To give a claim
//     up, it writes to each of them, whether the claim shows there or not.
//
// A restored or rebuilt store breaks the second rule, and forgets. Two things make up for that.
// No address is handed out that somebody on the [LAN] has. And [Node.Review] writes a node's
// leases back from its journal, and ends those that it has given up since.
package pool
