// Package rtnl reads and changes links, addresses and routes over rtnetlink.
//
// It has two kinds of request. The first kind is what vishvananda/netlink lacks. Above all
// that is naming a network namespace by its ID (see Namespace), which needs neither a path to
// the namespace nor a thread inside it. The second kind is the forty or so requests that every
// ADD makes, for which that library is too slow (see package nlsock). For anything else, use
// the library.
package rtnl
