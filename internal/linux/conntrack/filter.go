package conntrack

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nlsock"
)

// From linux/netfilter/nfnetlink_conntrack.h, and the kernel's nf_internals.h.
const (
	attrFilter      = 25 // CTA_FILTER
	attrFilterFlags = 1  // CTA_FILTER_ORIG_FLAGS
	attrReplyFlags  = 2  // CTA_FILTER_REPLY_FLAGS

	bySource   = 1 << 0
	byProtocol = 1 << 3
	byDstPort  = 1 << 5
)

// Beyond this many entries, a few walks that the kernel filters beat one that it cannot.
const crowded = 4096

// Filter selects UDP flows by their original direction.
type Filter struct {
	// IPv4 and IPv6 are the families that are walked.
	IPv4, IPv6 bool
	// All selects every UDP flow. Otherwise a flow must go to one of Ports or come from one of Sources.
	All     bool
	Ports   map[uint16]bool
	Sources []netip.Addr
}

func (f Filter) selects(c Connection) bool {
	if c.Protocol != unix.IPPROTO_UDP {
		return false
	}
	return f.All || f.Ports[c.Original.Dst.Port()] || slices.Contains(f.Sources, c.Original.Src.Addr())
}

func (f Filter) empty() bool { return !f.All && len(f.Ports) == 0 && len(f.Sources) == 0 }

// List returns the flows that the filter selects. Its walks, one for each family, run side by side.
func (f Filter) List() ([]Connection, error) {
	if f.empty() {
		return nil, nil
	}
	entries := countEntries()
	if entries == 0 {
		return nil, nil
	}
	if entries <= maxProcEntries {
		if flows, ok := f.readProcTable(); ok {
			return flows, nil
		}
	}
	parts := f.split(entries)
	flows := make([][]Connection, len(parts))
	errs := make([]error, len(parts))
	var walks sync.WaitGroup
	for i, part := range parts {
		walks.Go(func() { flows[i], errs[i] = walk(part.family(), part.kernelFilter(), part.selects) })
	}
	walks.Wait()
	return slices.Concat(flows...), errors.Join(errs...)
}

// split returns a filter of one family for each walk of a table with so many entries.
func (f Filter) split(entries int) (parts []Filter) {
	portAndSources := !f.All && len(f.Ports) == 1 && len(f.Sources) > 0
	switch {
	case f.IPv4 && portAndSources && entries > crowded:
		parts = []Filter{{IPv4: true, Ports: f.Ports}, {IPv4: true, Sources: f.Sources}}
	case f.IPv4:
		parts = []Filter{{IPv4: true, All: f.All, Ports: f.Ports, Sources: f.Sources}}
	}
	if f.IPv6 {
		parts = append(parts, Filter{IPv6: true, All: f.All, Ports: f.Ports, Sources: f.Sources})
	}
	return parts
}

// family is that of a filter which split has returned.
func (f Filter) family() uint8 {
	if f.IPv4 {
		return unix.AF_INET
	}
	return unix.AF_INET6
}

// kernelFilter returns the attributes that have the kernel leave out other protocols. If the
// filter has just one port or one source, the kernel leaves out all other flows too.
//
// Kernels before 5.8 ignore these attributes. Many later ones compare IPv6 addresses the wrong
// way round, so none is passed.
func (f Filter) kernelFilter() []nlsock.Part {
	tuple := nl.NewRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_ORIG, nil)
	proto := tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_PROTO, nil)
	proto.AddRtAttr(nl.CTA_PROTO_NUM, nl.Uint8Attr(unix.IPPROTO_UDP))
	flags := uint32(byProtocol)

	ports := slices.Collect(maps.Keys(f.Ports))
	sources := slices.DeleteFunc(slices.Clone(f.Sources), func(addr netip.Addr) bool { return addr.Is4() != f.IPv4 })
	justOne := !f.All && len(ports)+len(sources) == 1
	switch {
	case justOne && len(ports) == 1:
		proto.AddRtAttr(nl.CTA_PROTO_DST_PORT, nl.BEUint16Attr(ports[0]))
		flags |= byDstPort
	case justOne && f.IPv4:
		ip := tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_IP, nil)
		ip.AddRtAttr(nl.CTA_IP_V4_SRC, sources[0].AsSlice())
		flags |= bySource
	}
	filter := nl.NewRtAttr(unix.NLA_F_NESTED|attrFilter, nil)
	filter.AddRtAttr(attrFilterFlags, nl.Uint32Attr(flags))
	return []nlsock.Part{tuple, filter}
}
