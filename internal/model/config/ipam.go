package config

import (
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
	// LeaseDir is where host-local keeps this network's leases, else empty.
	LeaseDir string
	model.Ranges
	// Fixed are the addresses that static gives, or that the entry itself asks host-local for.
	Fixed []netip.Addr
}

// Has reports whether IPAM is known to give addresses of a family.
func (i IPAM) Has(family model.Family) bool {
	of := func(addr netip.Addr) bool { return model.FamilyOf(addr) == family }
	return (i.Type == DHCP && family == model.IPv4) || slices.ContainsFunc(i.Fixed, of) ||
		slices.ContainsFunc(i.Ranges, func(r model.Range) bool { return of(r.First) })
}

// HostLocalOn returns an ipam object with an address and a default route for each subnet.
func HostLocalOn(subnets []netip.Prefix) Object {
	var ranges [][]Object
	var routes []Object
	for _, subnet := range subnets {
		ranges = append(ranges, []Object{{"subnet": Marshal(subnet)}})
		routes = append(routes, Object{"dst": Marshal(netip.PrefixFrom(model.FamilyOf(subnet.Addr()).Unspecified(), 0))})
	}
	return Object{"type": Marshal(HostLocal), "ranges": Marshal(ranges), "routes": Marshal(routes)}
}

func readIPAM(entry Reader, d Delegate, n *Network) IPAM {
	r := entry.Child("ipam", Read[Object](entry, "ipam", nil))
	ipam := IPAM{Type: pluginType(r)}
	written, args := d.written(entry, n)
	sent := Reader{n.Runtime, "runtimeConfig.", r.err}
	switch ipam.Type {
	case "":
		switch {
		case len(r.Object) == 0 || !d.Stock():
		case !r.Has("type"):
			r.Failf("type", "is missing").Fixf(`name an IPAM plugin, such as "host-local"`)
		case len(r.Object) > 1:
			n.warnf("%stype is empty, so the other keys of that ipam are ignored", r.path)
		}
	case HostLocal:
		dir := Read(r, "dataDir", "")
		if dir == "" {
			dir = DataDir
		}
		ipam.LeaseDir, ipam.Ranges = filepath.Join(dir, n.Name), readRanges(r)
		ipam.Ranges = append(readRangeSets(written, capIPRanges), ipam.Ranges...)
		if !n.Runtime.Has(CapIPs) {
			ipam.Fixed = readAddrs(written)
		}
		ipam.Fixed = distinct(ipam.Fixed, readAddrs(args))
		if d.Declares(capIPRanges) {
			ipam.Ranges = append(readRangeSets(sent, capIPRanges), ipam.Ranges...)
		} else if len(ipam.Ranges) == 0 {
			r.Failf("ranges", "host-local needs addresses").Fixf(`add them, as in "ranges": [[{"subnet": %q}]]`, DefaultSubnet)
		}
		for i, a := range ipam.Ranges {
			if slices.ContainsFunc(ipam.Ranges[:i], a.Overlaps) {
				r.Failf("ranges", "%s to %s overlaps an earlier range", a.First, a.Last).Fixf("keep them apart")
			}
		}
	case Static:
		for i, o := range Read[[]Object](r, "addresses", nil) {
			item := r.Child(fmt.Sprintf("addresses[%d]", i), o)
			prefix, err := netip.ParsePrefix(Read(item, "address", ""))
			if err != nil {
				item.Failf("address", `want an address with its prefix length, like "192.0.2.5/24"`)
			}
			ipam.Fixed = append(ipam.Fixed, prefix.Addr())
		}
		// Each of these replaces what came before.
		sources := []Reader{args, written}
		if d.Declares(CapIPs) {
			sources = append(sources, Reader{n.Runtime, "", new(error)}) // a fault in it is the request's
		}
		for _, source := range sources {
			if addrs := readAddrs(source); len(addrs) > 0 {
				ipam.Fixed = addrs
			}
		}
	default:
		// Other plugins often borrow host-local's keys. Their faults are theirs to report.
		var fault error
		if ranges := readRanges(Reader{r.Object, "", &fault}); fault == nil {
			ipam.Ranges = ranges
		}
	}
	return ipam
}

func readRanges(r Reader) []model.Range {
	var ranges []model.Range
	if r.Has("subnet") {
		ranges = append(ranges, readRange(r))
	}
	return append(ranges, readRangeSets(r, "ranges")...)
}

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
	addr := func(key string, fallback netip.Addr) netip.Addr {
		text := Read(r, key, "")
		if text == "" {
			return fallback
		}
		addr, err := netip.ParseAddr(text)
		addr = addr.Unmap()
		// A gateway may lie outside the subnet, as IPv6's link-local ones do.
		usableGateway := key == "gateway" && addr.Is4() == subnet.Addr().Is4() && addr.Zone() == ""
		if err != nil || (!usableGateway && !subnet.Contains(addr)) {
			r.Failf(key, "%.60q is not an address in %s", text, subnet).Fixf("choose one that is")
		}
		return addr
	}
	first := subnet.Addr().Next()
	span := model.Range{Subnet: subnet, First: addr("rangeStart", first), Last: addr("rangeEnd", lastHost(subnet)), Gateway: addr("gateway", first)}
	if span.Last.Less(span.First) {
		r.Failf("rangeEnd", "%s is below rangeStart %s", span.Last, span.First).Fixf("swap them")
	}
	return span
}

// ParseSubnet returns a valid subnet even after a fault, so callers can go on.
func ParseSubnet(r Reader, key, text string) netip.Prefix {
	subnet, err := netip.ParsePrefix(text)
	switch {
	case err != nil || subnet.Addr().Is4In6():
		r.Failf(key, "%.60q is not a subnet", text).Fixf("write it in CIDR form, like %q", DefaultSubnet)
	case subnet != subnet.Masked():
		r.Failf(key, "%s has host bits set", subnet).Fixf("write %s", subnet.Masked())
	case subnet.Bits() > subnet.Addr().BitLen()-2:
		r.Failf(key, "%s has no room for a gateway and a container", subnet).Fixf("use /%d or larger", subnet.Addr().BitLen()-2)
	case subnet.Addr().IsLoopback() || subnet.Addr().IsMulticast() || subnet.Addr().IsUnspecified():
		r.Failf(key, "%s is reserved", subnet).Fixf("choose a private range, like %q", DefaultSubnet)
	default:
		return subnet
	}
	return netip.MustParsePrefix(DefaultSubnet)
}

// lastHost returns the subnet's last address, short of IPv4's broadcast.
func lastHost(subnet netip.Prefix) netip.Addr {
	last := netipx.PrefixLastIP(subnet)
	if last.Is4() {
		return last.Prev()
	}
	return last
}
