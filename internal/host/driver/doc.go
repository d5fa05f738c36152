// Package driver makes and removes a container's interfaces.
//
// There are two drivers. [Plugins] runs other CNI plugins, the delegates. [Builtin] does the work
// of the stock bridge, ptp and host-local plugins in this process, and passes all other steps on. It
// leaves what those would have left: the same links, addresses, routes, leases and result.
//
// Builtin has nothing of its own to undo or check. The record names an attachment's links and
// leases, and under either driver they are removed and verified by that.
package driver
