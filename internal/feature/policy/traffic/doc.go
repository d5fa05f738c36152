// Package traffic has the values for who has connected to whom, and what can be concluded from them.
// It does no I/O, and builds on every system.
//
//	flow.go     a Flow is the connections from one End to a port of another, and a Record is a list of them
//	tally.go    adds flows up, of one node or of many, and keeps their number bounded
//	judge.go    says which flows a policy allows
//	suggest*.go writes a policy that allows just some flows
//
// The rules of package tables count connections by address. Package logbook turns those counts into flows while
// the addresses still mean the same jobs, and keeps them on disk.
package traffic
