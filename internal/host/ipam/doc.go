// Package ipam reads and writes the leases of the host-local IPAM plugin, and keeps them in line
// with the containers that run.
//
// A lease is a file that is named after its address. It holds the container ID, CR LF and the
// interface name; old ones hold the ID alone. Each network has a directory of them, a [Dir], which
// we share with the stock plugin and change only under that plugin's own lock.
//
// host-local knows only its files, so they can go wrong in two ways. A lease may outlive its
// container, after a reboot or a killed call. [Release] and [ReleaseEarlier] free those, on proof
// that the owner is gone. Or a running container may lose its lease, so that its address would be
// given out again. [Repair] writes those back.
//
// Nothing here needs the host lock.
package ipam
