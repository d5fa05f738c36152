// Package spec reads a policy file, and says who may connect to whom under it. It does no
// I/O. docs/policy.md describes the file.
//
// Parse turns the text into a Policy, or into an Error with a line and a column. Questions
// about it come at three levels:
//
//   - Judge decides one connection between two parties. A Party is an Endpoint, such as a job
//     or the host, with the rules that select it. The client's egress and the server's ingress
//     must both consent.
//   - An Evaluator knows who has which address, on this node and on others, and so decides a
//     connection between two addresses.
//   - Paths and Gains list all that is allowed among a set of jobs. classes.go spares them most pairs of jobs.
//
// A peer that is a Domain names the addresses of a container's Lookups, which the caller must have read.
//
// peer.go is the only file that tells the kinds of peer in a "from" or "to" apart. A new kind gets
// a constant there, and a case each in sameLimits, parser.peer, Peer.matches and Peer.clientWords.
//
// Package tables builds the kernel's rules from the same Policy. This package only predicts
// them, for `policy explain` and the like, and tests with real packets hold the two together.
package spec
