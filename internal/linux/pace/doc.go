// Package pace decides when repeated work runs.
//
// A [Runner] is the one loop: it runs a piece of work when it is woken or falls due, and never
// sooner than the work's last run has allowed. The work computes those bounds, as from a [Backoff]
// after failures. The package builds on every system.
package pace
