// Package neighbour speaks ARP and neighbour discovery on an Ethernet link, without the kernel's
// neighbour table. So it works on a link that has no address.
//
// [Announcement] says where an address is, and [Probe] asks whether anybody has one.
package neighbour
