// Package lock provides exclusive file locks whose waits end with a context.
//
// A lock belongs to the process that took it. Child processes do not inherit
// it, so the kernel releases it the moment its holder dies.
//
// Locking needs Linux. [ErrHeld] is there on every system.
package lock
