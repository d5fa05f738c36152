// Package tc keeps packet filters on links, in the kernel's traffic control. They are no part of
// netfilter, so they outlast a flush of the firewall.
//
// A filter is a [Program] of classic BPF, which needs no compiler, no pinned file and no privilege
// beyond the network namespace. It can read a frame and drop it, but cannot change it.
//
// [Read] returns what a link has, and [Link.Write] changes that. Filters hang on the link's clsact
// qdisc, which Write adds if need be, and removes again with the last filter. Other programs'
// qdiscs and filters stay, and see every frame that ours do not drop. The one exception is an
// ingress qdisc that only hands all frames to a shaper: see redirect.go.
package tc
