package config

import (
	"cmp"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"

	"go4.org/netipx"

	"nomad-bridge-cni/internal/model"
)

// The IPAM plugins that we know more of than their name.
const (
	HostLocal = "host-local"
	Static    = "static"
	DHCP      = "dhcp"
)

// Where lease directories are unless a conflist says otherwise.
const (
	// DataDir is host-local's default.
	DataDir = "/var/lib/cni/networks"
	// NomadDataDir is what recent releases of Nomad set for their built-in network.
	NomadDataDir = "/var/run/cni"
)

// IPAM is the ipam object of an interface plugin.
type IPAM struct {
	// Type is empty if the interface gets no address from a plugin.
	Type string
	// LeaseDir is where host-local keeps this network's leases. It is empty for other plugins.
	LeaseDir string
	model.Ranges
	// Fixed are the addresses that static gives, or that the entry itself asks host-local for.
	Fixed []netip.Addr
}

// Has reports whether IPAM is known to give addresses of a family.
func (i IPAM) Has(family model.Family) bool {
	if i.Type == DHCP && family == model.IPv4 {
		return true
	}
	hasFixed := slices.ContainsFunc(i.Fixed, func(addr netip.Addr) bool { return model.FamilyOf(addr) == family })
	hasRange := slices.ContainsFunc(i.Ranges, func(r model.Range) bool { return model.FamilyOf(r.First) == family })
	return hasFixed || hasRange
}

// HostLocalOn returns an ipam object with an address and a default route for each subnet.
func HostLocalOn(subnets []netip.Prefix) Object {
	var ranges [][]Object
	var routes []Object
	for _, subnet := range subnets {
		everywhere := netip.PrefixFrom(model.FamilyOf(subnet.Addr()).Unspecified(), 0)
		ranges = append(ranges, []Object{{"subnet": Marshal(subnet)}})
		routes = append(routes, Object{"dst": Marshal(everywhere)})
	}
	return Object{"type": Marshal(HostLocal), "ranges": Marshal(ranges), "routes": Marshal(routes)}
}

func readIPAM(entry Reader, d Delegate, n *Network) IPAM {
	r := entry.readChild("ipam")
	pluginType := readPluginType(r)
	switch pluginType {
	case "":
		if d.Stock() {
			checkUntypedIPAM(r, n)
		}
		return IPAM{}
	case HostLocal:
		return readHostLocal(r, entry, d, n)
	case Static:
		return IPAM{Type: Static, Fixed: readStatic(r, entry, d, n)}
	default:
		return IPAM{Type: pluginType, Ranges: borrowedRanges(r.Object)}
	}
}

// checkUntypedIPAM looks at an ipam object that names no plugin, and so gives no address.
func checkUntypedIPAM(r Reader, n *Network) {
	if len(r.Object) == 0 {
		return
	}
	if !r.Has("type") {
		r.Failf("type", "is missing").Fixf(`name an IPAM plugin, such as "host-local"`)
	} else if len(r.Object) > 1 {
		n.warnf("%stype is empty, so the other keys of that ipam are ignored", r.path)
	}
}

// readHostLocal reads the ipam object r of an entry. As in host-local, the ranges of a runtimeConfig
// come before those of the object.
func readHostLocal(r, entry Reader, d Delegate, n *Network) IPAM {
	dataDir := cmp.Or(Read(r, "dataDir", ""), DataDir)
	ownRanges := readRanges(r)
	written := d.ownRuntimeConfig(entry, n)
	writtenRanges := readRangeSets(written, capIPRanges)

	var writtenAddrs []netip.Addr
	if !n.Runtime.Has(CapIPs) {
		writtenAddrs = readIPs(written)
	}
	fixed := distinct(writtenAddrs, readIPs(ownArgs(entry)))

	var sentRanges []model.Range
	if d.Declares(capIPRanges) {
		sentRanges = readRangeSets(n.runtimeConfig(r), capIPRanges)
	}
	ranges := slices.Concat(sentRanges, writtenRanges, ownRanges)
	if len(ranges) == 0 && !d.Declares(capIPRanges) {
		r.Failf("ranges", "host-local needs addresses").Fixf(`add them, as in "ranges": [[{"subnet": %q}]]`, DefaultSubnet)
	}
	for i, later := range ranges {
		if slices.ContainsFunc(ranges[:i], later.Overlaps) {
			r.Failf("ranges", "%s to %s overlaps an earlier range", later.First, later.Last).Fixf("keep them apart")
		}
	}
	return IPAM{Type: HostLocal, LeaseDir: filepath.Join(dataDir, n.Name), Ranges: ranges, Fixed: fixed}
}

// readStatic returns the addresses that the static plugin gives, for the ipam object r of an entry.
func readStatic(r, entry Reader, d Delegate, n *Network) (fixed []netip.Addr) {
	for i, o := range Read[[]Object](r, "addresses", nil) {
		item := r.Child(fmt.Sprintf("addresses[%d]", i), o)
		prefix, err := netip.ParsePrefix(Read(item, "address", ""))
		if err != nil {
			item.Failf("address", `want an address with its prefix length, like "192.0.2.5/24"`)
		}
		fixed = append(fixed, prefix.Addr())
	}
	// Each of these replaces what came before.
	sources := []Reader{ownArgs(entry), d.ownRuntimeConfig(entry, n)}
	if d.Declares(CapIPs) {
		sources = append(sources, lenientReader(n.Runtime)) // Network.Request reports a fault in it
	}
	for _, source := range sources {
		addrs := readIPs(source)
		if len(addrs) > 0 {
			fixed = addrs
		}
	}
	return fixed
}

// borrowedRanges returns the ranges of an unknown IPAM plugin, since many borrow host-local's keys.
// If they do not read as those, it returns none, and leaves any fault to the plugin.
func borrowedRanges(ipam Object) model.Ranges {
	r := newReader(ipam, "")
	ranges := readRanges(r)
	if r.fault() != nil {
		return nil
	}
	return ranges
}

// readRanges reads both ways to give ranges: one in the ipam object itself, and sets under "ranges".
func readRanges(r Reader) []model.Range {
	var ranges []model.Range
	if r.Has("subnet") {
		ranges = append(ranges, readRange(r))
	}
	return append(ranges, readRangeSets(r, "ranges")...)
}

// readRangeSets returns the ranges of all sets under key, in one list.
func readRangeSets(r Reader, key string) (ranges []model.Range) {
	for i, set := range Read[[][]Object](r, key, nil) {
		for j, o := range set {
			if len(ranges) == MaxPrefixes {
				r.Failf(key, "exceeds the limit of %d ranges", MaxPrefixes).Fixf("use fewer, larger ones")
				return nil
			}
			ranges = append(ranges, readRange(r.Child(fmt.Sprintf("%s[%d][%d]", key, i, j), o)))
		}
	}
	return ranges
}

func readRange(r Reader) model.Range {
	subnet := ParseSubnet(r, "subnet", Read(r, "subnet", ""))
	firstHost := subnet.Addr().Next()
	// A gateway may lie outside the subnet, as IPv6's link-local ones do.
	canBeGateway := func(addr netip.Addr) bool { return addr.Is4() == subnet.Addr().Is4() && addr.Zone() == "" }
	readAddr := func(key string, fallback netip.Addr, usable func(netip.Addr) bool) netip.Addr {
		text := Read(r, key, "")
		if text == "" {
			return fallback
		}
		addr, err := netip.ParseAddr(text)
		addr = addr.Unmap()
		if err != nil || !usable(addr) {
			r.Failf(key, "%.60q is not an address in %s", text, subnet).Fixf("choose one that is")
		}
		return addr
	}
	addrs := model.Range{
		Subnet:  subnet,
		First:   readAddr("rangeStart", firstHost, subnet.Contains),
		Last:    readAddr("rangeEnd", lastHost(subnet), subnet.Contains),
		Gateway: readAddr("gateway", firstHost, canBeGateway),
	}
	if addrs.Last.Less(addrs.First) {
		r.Failf("rangeEnd", "%s is below rangeStart %s", addrs.Last, addrs.First).Fixf("swap them")
	}
	return addrs
}

// lastHost returns the subnet's last address, short of IPv4's broadcast.
func lastHost(subnet netip.Prefix) netip.Addr {
	last := netipx.PrefixLastIP(subnet)
	if last.Is4() {
		return last.Prev()
	}
	return last
}
