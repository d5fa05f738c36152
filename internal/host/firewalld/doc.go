// Package firewalld makes a running firewalld match a model.Zoning, over D-Bus.
//
// On its nftables backend firewalld filters forwarded packets in a table of its own, where
// our accepts do not count. A container's packets pass there because its link or subnet is
// bound to a zone (zones.go). Clients that connect straight to a container pass by a
// firewalld policy of ours, which comes after the operator's (policy.go).
//
// Containers join a zone that exists already, both at run time and permanently, so a reload
// loses nothing and none is needed. Only the policy takes one, once, because firewalld cannot
// create a policy at run time. reload.go puts back what that reload discards.
//
// Nothing in firewalld's configuration tells our entries from the operator's, so a file lists
// those that we own and must undo (owned.go).
package firewalld
