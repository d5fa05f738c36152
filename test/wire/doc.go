// Package wire sends numbered messages between network namespaces over real TCP and UDP, and notes
// where each one arrives. Nothing waits for an answer. So a closed path costs no timeout, and a
// datagram that gets through in only one direction is seen.
//
//	station.go   the listeners of one namespace, and the log of what reaches them
//	burst.go     many new connections at once, with one message each
//	flow.go      a connection that stays open
package wire
