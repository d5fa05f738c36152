package config

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"nomad-bridge-cni/internal/model"
)

// The keys that the builtin driver implements. An entry with any other goes to its stock plugin.
var (
	entryKeys  = []string{"type", "name", "cniVersion", "ifName", "capabilities", "args", "runtimeConfig"}
	bridgeKeys = []string{
		"bridge", "isGateway", "isDefaultGateway", "forceAddress", "ipMasq", "ipMasqBackend", "mtu",
		"hairpinMode", "promiscMode", "portIsolation", "ipam", "dns",
	}
	ptpKeys       = []string{"ipMasq", "ipMasqBackend", "mtu", "ipam", "dns"}
	hostLocalKeys = []string{"type", "ranges", "routes", "dataDir", "resolvConf"}
	rangeKeys     = []string{"subnet", "rangeStart", "rangeEnd", "gateway"}
	routeKeys     = []string{"dst", "gw", "mtu", "advmss", "priority", "table", "scope"}
	portmapKeys   = []string{"snat", "masqAll", "markMasqBit", "backend"}
)

// switchKeys are keys that the builtin driver lacks, but that ask for nothing while they are false, 0
// or an empty list.
var switchKeys = []string{
	"vlan", "preserveDefaultVlan", "macspoofchk", "enabledad", "disableContainerInterface", "conditionsV4", "conditionsV6",
}

// readBuiltin notes in a bridge, ptp or portmap entry whether the builtin driver can serve it.
func (d *Delegate) readBuiltin(r Reader, n *Network) {
	switch d.Type {
	case TypePortmap:
		d.Unimplemented = unimplementedKey(r, entryKeys, portmapKeys)
	case TypeBridge, TypePTP:
		// If the entry goes to the stock plugin, that judges its values. So faults are kept apart until
		// it is known who serves it.
		entry := newReader(r.Object, r.path)
		b := builtinVethReader{delegate: d, network: n}
		b.readEntry(entry)
		d.Unimplemented = b.unimplemented
		if d.Unimplemented == "" {
			d.Link.BuiltinVeth = b.veth
			r.Fail(entry.fault())
		}
	}
}

// unimplementedKey returns the field of the first key that asks for something and is in none of the
// lists, or "".
func unimplementedKey(r Reader, lists ...[]string) string {
	for _, key := range r.sortedKeys() {
		implemented := slices.ContainsFunc(lists, func(keys []string) bool { return among(keys, key) })
		if !implemented && !asksForNothing(key, string(r.Object[key])) {
			return r.path + shortened(key)
		}
	}
	return ""
}

func asksForNothing(key, value string) bool {
	isOff := value == "false" || value == "0" || value == "[]"
	return value == "null" || (isOff && among(switchKeys, key))
}

// builtinVethReader reads from a bridge or ptp entry the part of a BuiltinVeth that is the same for
// every container. The entry's Link has been read already.
type builtinVethReader struct {
	delegate *Delegate
	network  *Network

	veth *model.BuiltinVeth
	// unimplemented is the first field that the builtin driver does not implement, if any.
	unimplemented string
	// ungrouped are those of the Link's ranges that are not in one of veth.RangeSets yet.
	ungrouped model.Ranges
}

func (b *builtinVethReader) noteUnimplemented(field string) {
	b.unimplemented = cmp.Or(b.unimplemented, field)
}

func (b *builtinVethReader) readEntry(entry Reader) {
	link := b.delegate.Link
	b.veth = &model.BuiltinVeth{
		Bridge:       link.Bridge,
		Hairpin:      link.Hairpin,
		Isolated:     link.Isolated,
		Promisc:      link.Promisc,
		Gateway:      link.Gateway,
		ForceAddress: Read(entry, "forceAddress", false),
		DefaultRoute: Read(entry, "isDefaultGateway", false),
		DNS:          readEntryDNS(entry),
	}
	implemented := bridgeKeys
	if b.delegate.Type == TypePTP {
		implemented = ptpKeys
	}
	b.noteUnimplemented(unimplementedKey(entry, entryKeys, implemented))
	if link.IPAM.Type == "" {
		return
	}
	if link.IPAM.Type != HostLocal {
		b.noteUnimplemented(entry.path + "ipam.type")
	}
	written := entry.readChild("runtimeConfig")
	if written.Has(capIPRanges) {
		b.noteUnimplemented(written.path + capIPRanges)
	}
	if b.unimplemented == "" {
		b.readHostLocal(entry)
	}
}

// readEntryDNS returns nil if the entry's dns key is absent or says nothing.
func readEntryDNS(entry Reader) *types.DNS {
	dns := Read[*types.DNS](entry, "dns", nil)
	if dns == nil {
		return nil
	}
	hasList := dns.Nameservers != nil || dns.Search != nil || dns.Options != nil
	if !hasList && dns.Domain == "" {
		return nil
	}
	return dns
}

func (b *builtinVethReader) readHostLocal(entry Reader) {
	ipam := entry.readChild("ipam")
	b.noteUnimplemented(unimplementedKey(ipam, hostLocalKeys, rangeKeys))
	b.veth.ResolvConf = Read(ipam, "resolvConf", "")

	// The Link has the ranges of all sets in one list, in the order of these three sources.
	b.ungrouped = b.delegate.Link.IPAM.Ranges
	if b.delegate.Declares(capIPRanges) {
		b.groupSets(b.network.runtimeConfig(entry), capIPRanges)
	}
	if ipam.Has("subnet") {
		b.groupSet(entry, "ipam", 1)
	}
	b.groupSets(ipam, "ranges")

	for i, o := range Read[[]Object](ipam, "routes", nil) {
		item := ipam.Child(fmt.Sprintf("routes[%d]", i), o)
		b.noteUnimplemented(unimplementedKey(item, routeKeys))
		b.veth.Routes = append(b.veth.Routes, readRoute(item))
	}
}

// groupSets makes a range set for each that is listed under key.
func (b *builtinVethReader) groupSets(r Reader, key string) {
	for i, set := range Read[[][]Object](r, key, nil) {
		for j, o := range set {
			item := r.Child(fmt.Sprintf("%s[%d][%d]", key, i, j), o)
			b.noteUnimplemented(unimplementedKey(item, rangeKeys))
		}
		b.groupSet(r, fmt.Sprintf("%s[%d]", key, i), len(set))
	}
}

// groupSet makes a range set of the next size ranges, which messages name by key.
func (b *builtinVethReader) groupSet(r Reader, key string, size int) {
	size = min(size, len(b.ungrouped))
	set := b.ungrouped[:size]
	b.ungrouped = b.ungrouped[size:]
	b.veth.RangeSets = append(b.veth.RangeSets, set)

	mixesFamilies := slices.ContainsFunc(set, func(o model.Range) bool { return o.First.Is4() != set[0].First.Is4() })
	if len(set) == 0 || mixesFamilies {
		r.Failf(key, "a set needs ranges of one IP family").Fixf("give IPv4 and IPv6 a list each")
	}
	// Releases of host-local differ on a gateway outside the subnet, so the installed one decides.
	if slices.ContainsFunc(set, func(o model.Range) bool { return !o.Subnet.Contains(o.Gateway) }) {
		b.noteUnimplemented(r.path + key + ".gateway")
	}
}

func readRoute(r Reader) *types.Route {
	route := &types.Route{
		MTU:      Read(r, "mtu", 0),
		AdvMSS:   Read(r, "advmss", 0),
		Priority: Read(r, "priority", 0),
		Table:    readOptionalInt(r, "table"),
		Scope:    readOptionalInt(r, "scope"),
	}
	dstText := Read(r, "dst", "")
	if dst, err := netip.ParsePrefix(dstText); err == nil {
		route.Dst = *model.IPNet(dst)
	} else {
		r.Failf("dst", "%.60q is not a CIDR", dstText).Fixf(`write it like "0.0.0.0/0"`)
	}
	gatewayText := Read(r, "gw", "")
	route.GW = net.ParseIP(gatewayText)
	if gatewayText != "" && route.GW == nil {
		r.Failf("gw", "%.60q is not an IP address", gatewayText).Fixf("give the router's, or leave it out for the gateway")
	}
	return route
}

func readOptionalInt(r Reader, key string) *int {
	if !r.Has(key) {
		return nil
	}
	return new(Read(r, key, 0))
}

// PortRequest returns the MAC and the addresses that the stock bridge and host-local
// plugins would find in this input. The MAC is nil if there is none.
func PortRequest(entry, runtime Object, args Args) (net.HardwareAddr, []netip.Addr, error) {
	r := newReader(runtime, runtimeConfigPath)
	configArgs, _ := entry.Lookup("args")
	addrs := requestedAddrs(r, configArgs, "") // the plan has moved those of CNI_ARGS into the runtimeConfig
	mac := requestedMAC(r, configArgs, args)
	if r.fault() != nil {
		return nil, nil, r.fault()
	}
	return mac, addrs, nil
}

// requestedMAC returns the MAC from the runtimeConfig, or else from the args of the configuration, or
// else from CNI_ARGS.
func requestedMAC(runtime Reader, configArgs json.RawMessage, envArgs Args) net.HardwareAddr {
	text := envArgs.Get("MAC")
	field := "CNI_ARGS MAC"
	for _, source := range []Reader{cniArgs(runtime, configArgs), runtime} {
		given := Read(source, "mac", "")
		if given != "" {
			text = given
			field = source.path + "mac"
		}
	}
	if text == "" {
		return nil
	}
	mac, err := net.ParseMAC(text)
	if err != nil || !isUnicastEthernet(mac) {
		runtime.Fail(Faultf(field, "%.60q is not a unicast MAC", text).Fixf(`write it like "02:00:00:00:00:05"`))
	}
	return mac
}

func isUnicastEthernet(mac net.HardwareAddr) bool {
	const (
		ethernetLength = 6
		multicastBit   = 1
	)
	if len(mac) != ethernetLength {
		return false
	}
	allZero := slices.Max(mac) == 0
	return mac[0]&multicastBit == 0 && !allZero
}

// BuiltinServes reports whether the builtin driver could have made all that the stock bridge or ptp
// plugin makes of this input. It could not if that plugin writes masquerade rules of its own.
func BuiltinServes(input []byte) bool {
	entry, err := ParseObject(input)
	if err != nil {
		return false
	}
	r := newReader(entry, "")
	link := readDelegate(r, &Network{Builtin: true}).Link
	if r.fault() != nil || link == nil {
		return false
	}
	return link.BuiltinVeth != nil && !link.Masquerade
}
