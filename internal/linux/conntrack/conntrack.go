// Package conntrack removes UDP flows that predate a change of port mappings.
//
// NAT is decided on a flow's first packet, and a steady UDP sender keeps its
// flow alive for ever, so it would never see the new rules.
package conntrack

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Flow is one tracked UDP flow. Reply is Original reversed, unless it is NATed.
type Flow struct {
	Original, Reply Tuple
	// key is the kernel's own description, by which the flow is deleted.
	key []byte
}

// Redirected reports whether NAT has changed the flow's destination.
func (f Flow) Redirected() bool { return f.Reply.Src != f.Original.Dst }

// Tuple is one direction of a flow.
type Tuple struct{ Src, Dst netip.AddrPort }

// Filter selects the flows that may be stale.
type Filter struct {
	IPv4, IPv6 bool
	// Ports are destination ports. Nil selects every UDP flow.
	Ports map[uint16]bool
	// Sources add the flows that these addresses started, whatever their port.
	Sources []netip.Addr
}

func (s Filter) covers(src netip.Addr, dstPort uint16) bool {
	return s.Ports == nil || s.Ports[dstPort] || slices.Contains(s.Sources, src)
}

func (s Filter) empty() bool { return s.Ports != nil && len(s.Ports)+len(s.Sources) == 0 }

// Evict deletes the flows in scope for which stale is true. Call it after the
// rules have changed.
func Evict(scope Filter, stale func(Flow) bool) error {
	flows, err := scope.List()
	return errors.Join(err, DeleteFlows(flows, stale))
}

// List returns the flows in scope. It walks the kernel's table once per family, which
// takes milliseconds even when that is nearly empty.
func (s Filter) List() ([]Flow, error) {
	// Beyond this many entries, two walks that the kernel filters beat one that it cannot.
	const crowded = 4096
	if s.empty() {
		return nil, nil
	}
	count := countEntries()
	if flows, whole := s.readProcTable(count); whole {
		return flows, nil
	}
	var flows [3][]Flow
	var errs [3]error
	var wg sync.WaitGroup
	walk := func(i int, part Filter, family uint8) {
		wg.Go(func() { flows[i], errs[i] = part.dumpFamily(family) })
	}
	switch {
	case s.IPv4 && len(s.Ports) == 1 && len(s.Sources) > 0 && count > crowded:
		walk(0, Filter{Ports: s.Ports}, unix.AF_INET)
		walk(1, Filter{Ports: map[uint16]bool{}, Sources: s.Sources}, unix.AF_INET)
	case s.IPv4:
		walk(0, s, unix.AF_INET)
	}
	if s.IPv6 {
		walk(2, s, unix.AF_INET6)
	}
	wg.Wait()
	return slices.Concat(flows[:]...), errors.Join(errs[:]...)
}

func (s Filter) dumpFamily(family uint8) (flows []Flow, err error) {
	req := newRequest(nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP)
	req.AddData(&nl.Nfgenmsg{NfgenFamily: family})
	s.filter(req, family)
	err = req.ExecuteIter(unix.NETLINK_NETFILTER, 0, func(message []byte) bool {
		flows = s.collect(flows, message)
		return true
	})
	if err != nil && !errors.Is(err, nl.ErrDumpInterrupted) {
		return flows, fmt.Errorf("list conntrack entries: %w", err)
	}
	return flows, nil
}

// filter has the kernel leave out other protocols, and all but the scope's flows if it
// has just one port or one source. Kernels before 5.8 ignore it, and many later ones
// compare IPv6 addresses the wrong way round.
func (s Filter) filter(req *nl.NetlinkRequest, family uint8) {
	const ctaFilter, ctaFilterOrigFlags, bySource, byProtocol, byDstPort = 25, 1, 1 << 0, 1 << 3, 1 << 5
	sources := slices.DeleteFunc(slices.Clone(s.Sources), func(addr netip.Addr) bool { return addr.Is4() != (family == unix.AF_INET) })
	tuple := nl.NewRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_ORIG, nil)
	proto := tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_PROTO, nil)
	proto.AddRtAttr(nl.CTA_PROTO_NUM, nl.Uint8Attr(unix.IPPROTO_UDP))
	flags := uint32(byProtocol)
	switch {
	case s.Ports == nil || len(s.Ports)+len(sources) != 1:
	case len(s.Ports) == 1:
		for port := range s.Ports {
			proto.AddRtAttr(nl.CTA_PROTO_DST_PORT, nl.BEUint16Attr(port))
		}
		flags |= byDstPort
	case family == unix.AF_INET:
		tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_IP, nil).AddRtAttr(nl.CTA_IP_V4_SRC, sources[0].AsSlice())
		flags |= bySource
	}
	filter := nl.NewRtAttr(unix.NLA_F_NESTED|ctaFilter, nil)
	filter.AddRtAttr(ctaFilterOrigFlags, nl.Uint32Attr(flags))
	req.AddData(tuple)
	req.AddData(filter)
}

// DeleteFlows deletes those of the flows for which stale is true.
func DeleteFlows(flows []Flow, stale func(Flow) bool) error {
	for _, flow := range flows {
		if !stale(flow) {
			continue
		}
		req := newRequest(nl.IPCTNL_MSG_CT_DELETE, unix.NLM_F_ACK)
		req.AddRawData(flow.key)
		if _, err := req.Execute(unix.NETLINK_NETFILTER, 0); err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("delete a conntrack entry: %w", err)
		}
	}
	return nil
}

func newRequest(operation, flags int) *nl.NetlinkRequest {
	return nl.NewNetlinkRequest(unix.NFNL_SUBSYS_CTNETLINK<<8|operation, flags)
}

// sysctl returns "" if the setting is absent.
func sysctl(name string) string {
	value, _ := os.ReadFile("/proc/sys/net/netfilter/" + name)
	return strings.TrimSpace(string(value))
}
