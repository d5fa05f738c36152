// Package portmap describes host port mappings: how runtimes spell them, when
// two collide, and the iptables rules that the stock portmap plugin writes
// for them.
package portmap
