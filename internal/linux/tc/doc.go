// Package tc keeps packet filters on links, in the kernel's traffic control. They are no part of
// netfilter, so they outlast a flush of the firewall.
//
// A filter is a [Program] of classic BPF, which needs no compiler and no pinned file. It can read a
// frame and drop it, but cannot change it. [Read] returns what a link has, and [Link.Write] changes that.
//
// The kernel has two places for a filter, and a [Placement] chooses between them:
//
//	clsact.go   A qdisc. Every kernel has it, and adding it is quick. But the link drops what it is given
//	            for a tenth of a millisecond meanwhile, and can have no ingress qdisc afterwards.
//	tcx.go      A hook of the link itself, with neither drawback. It needs Linux 6.6 and the real root,
//	            and many kernels wait some 10 ms for each filter.
//
// Other programs' qdiscs and filters stay. Ours come first, unless a qdisc's first priority is taken,
// which [Link.CheckFirst] reports. Later filters see every frame that ours do not drop, except one that is
// too short for a condition: see [Frame]. Without tcx we replace one kind of qdisc, an ingress qdisc that
// only hands all frames to a shaper: see redirect.go.
package tc
