// Package heal puts right what no single CNI call does, by looking at the whole host. It has four jobs.
//
// Repair gives the running containers back the rules, links and leases that they have lost, and
// Inspect says what that would take. CHECK, `init`, `repair`, `doctor` and the agent use them.
//
// Collection, in the gc files, removes what dead containers have left: records, leases, stock
// rules, locks and host-side links. An ADD that needs an address does a part of that, in addresses.go.
//
// Reattachment gives Nomad's Docker allocations their network back after a restart of dockerd,
// which puts each in a new, empty namespace while Nomad calls no plugin.
//
// Reset takes all that we have made off a host that has no containers.
//
// This package does not decide who is dead. It asks package liveness, and removes a record only
// with the proof that it gets there.
package heal
