package member

import (
	"cmp"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/rtnl"
)

// preference is what tells a link's addresses of one family apart, besides their flags.
type preference struct {
	// last is the address that the node has been using, and former are those that it has had to leave.
	last   netip.Addr
	former []netip.Addr
	// source is the address that the kernel picks for packets to the other nodes.
	source netip.Addr
}

// best returns the address to use. There must be at least one.
func (p preference) best(addrs []rtnl.Addr) rtnl.Addr {
	return slices.MinFunc(addrs, func(a, b rtnl.Addr) int {
		return cmp.Or(
			prefer(!isFleeting(a), !isFleeting(b)),
			prefer(!p.isFloating(a), !p.isFloating(b)),
			cmp.Compare(p.placeInFormer(a), p.placeInFormer(b)),
			prefer(a.Addr() == p.last, b.Addr() == p.last),
			prefer(a.Addr() == p.source, b.Addr() == p.source),
			prefer(!isSecondary(a), !isSecondary(b)),
		)
	})
}

// prefer orders true before false.
func prefer(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return 1
}

// isFleeting reports whether an address is not in use yet, or is on its way out.
func isFleeting(a rtnl.Addr) bool {
	temporary := a.Addr().Is6() && a.Flags&unix.IFA_F_TEMPORARY != 0
	return temporary || a.Flags&(unix.IFA_F_TENTATIVE|unix.IFA_F_DEPRECATED) != 0
}

// isSecondary reports whether an IPv4 address came after another of its subnet.
func isSecondary(a rtnl.Addr) bool { return a.Addr().Is4() && a.Flags&unix.IFA_F_SECONDARY != 0 }

// isFloating reports whether an address looks like one that keepalived or the like moves between
// machines: it has neither a subnet nor a lease. Some clouds give a machine's own address that form, but
// then it is the kernel's source. In IPv6 that proves nothing, since the newest address often is.
func (p preference) isFloating(a rtnl.Addr) bool {
	leased := a.Flags&unix.IFA_F_PERMANENT == 0
	isOwn := a.Addr().Is4() && a.Addr() == p.source
	return a.IsSingleIP() && !leased && !isOwn
}

// placeInFormer is less for an address that the node left earlier, and greatest for one that it never did.
func (p preference) placeInFormer(a rtnl.Addr) int {
	if at := slices.Index(p.former, a.Addr()); at >= 0 {
		return at
	}
	return len(p.former)
}

// formerAfter returns the addresses to go back to, once the node uses next. kept says whether the host
// still has the last one, which the node then leaves by choice.
func (p preference) formerAfter(next netip.Addr, kept bool) []netip.Addr {
	const most = 4
	former := slices.Clone(p.former)
	if at := slices.Index(former, next); at >= 0 {
		former = former[:at] // The later ones only stood in.
	} else if p.last.IsValid() && !kept {
		former = append(former, p.last)
	}
	if len(former) == 0 {
		return nil
	}
	return former[max(0, len(former)-most):]
}
