// Package nlsock is the way to talk netlink where vishvananda/netlink has no function for the
// job, or is too slow for it: a socket that makes requests or hears events, and a reader of
// the attributes in the kernel's messages. That library's nl package builds the requests.
//
// The libraries' own sockets and decoders are not used here because they cost too much. With
// the socket of vishvananda/netlink, which goes through the runtime's poller and needs 64 KiB
// for every reply, an ADD takes 4% longer. With the decoder of mdlayher/netlink, which copies
// every attribute that it passes, it takes 2% longer.
package nlsock
