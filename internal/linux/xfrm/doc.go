// Package xfrm keeps blocks in the kernel's IPsec policy database. A block drops the packets from
// a subnet that lack a mark. It is no part of netfilter, so it outlasts a flush of the firewall, and
// it encrypts nothing.
//
// The kernel looks at the addresses that a packet had before any NAT. Other programs' entries in the
// database stay as they are, and apply to every packet that has the mark.
package xfrm
