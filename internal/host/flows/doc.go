// Package flows decides which tracked UDP flows a change of rules or containers has made
// stale, and deletes them.
//
// The kernel decides NAT on a flow's first packet, and a steady UDP sender keeps its flow alive
// for ever. So such a sender would never see new rules. A flow is stale in two ways:
//
//   - It is misdirected: it goes to a mapped port, but not where the mapping now leads.
//   - It is abandoned: a container that is gone has started it. The peer keeps it alive, and
//     with it keeps the host's port from the container's replacement.
//
// Finding them takes a walk of the connection table. A call either does that beside its other
// work (Watch, Departed), or leaves it to the helper process (Backlog, Evict). An ADD listens for
// new flows during its walk, so that none slips in before the rules change.
//
// Either way, flows may be deleted after their address has been freed. So a teardown first
// leaves a note for each address (Vacate), and deletes its flows only while that note exists.
// An ADD that finds a note on its address deletes those flows itself, and removes the note
// before it returns (Inherited).
package flows
