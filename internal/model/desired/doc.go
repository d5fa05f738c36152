// Package desired works out what the host should look like. It does no I/O.
//
// A Snapshot is the ledger's contents at one moment, and Facts are what a transaction has seen of
// the host. Of turns the two into a State, which nothing changes afterwards. ADD, CHECK, DEL,
// `repair` and `doctor` all go by that one function. Zoning does the same for firewalld.
//
// A State has two halves. The shared half is chains, subnets, guards and bridges. It follows from
// the stored networks and from the copies that containers keep, and these may disagree, because a
// conflist can be edited while its containers run. Then:
//
//   - The strictest limit on access holds for a whole subnet.
//   - A subnet whose containers were started with different masquerading is cut into parts.
//   - A bridge gets the least MTU that anyone asks of it.
//
// The other half belongs to single attachments: port mappings, veths and routes. The fast path
// changes only that half, so the shared one must not depend on the containers' number or order.
//
// A feature keeps its files in the Snapshot as a Part, through which it can ask a few things of the
// core's rules and links.
//
// The Check methods of a Snapshot are the pure halves of the guards that a transaction validates.
package desired
