// Package hostports finds the host's own sockets on the ports that containers map.
//
// It first binds each port for a moment, which is quick however many sockets the host has.
// Only for the ports where that fails does it ask the kernel for a list.
//
// That covers Docker's published ports too: without its userland proxy, dockerd holds
// a socket on each itself.
package hostports
