// Package driver makes and removes a container's interfaces.
//
// There are two drivers. [Plugins] runs other CNI plugins, the delegates. [Builtin] does the work
// of the stock bridge, ptp and host-local plugins in this process, and passes all other steps on. It
// leaves what those would have left: the same links, addresses, routes, leases and result.
//
// Builtin has nothing of its own to undo or check. The record names an attachment's links and
// leases, and under either driver they are removed and verified by that.
//
// Plugins loads an ADD's first delegate while the plan is made, and that waits for its configuration. Each
// delegate has a tag in its environment, by which a timeout, or the call after a kill, finds and ends all of
// its descendants.
package driver
