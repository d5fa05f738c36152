package config

import (
	"cmp"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"nomad-bridge-cni/internal/model"
)

// The keys that the builtin driver implements.
var (
	entryKeys  = []string{"type", "name", "cniVersion", "ifName", "capabilities", "args", "runtimeConfig"}
	bridgeKeys = []string{
		"bridge", "isGateway", "isDefaultGateway", "forceAddress", "ipMasq", "ipMasqBackend", "mtu",
		"hairpinMode", "promiscMode", "portIsolation", "ipam", "dns",
	}
	hostLocalKeys = []string{"type", "ranges", "routes", "dataDir", "resolvConf"}
	rangeKeys     = []string{"subnet", "rangeStart", "rangeEnd", "gateway"}
	routeKeys     = []string{"dst", "gw", "mtu", "advmss", "priority", "table", "scope"}
	portmapKeys   = []string{"snat", "masqAll", "markMasqBit", "backend"}
	// offKeys are those that it lacks, and that ask for nothing while false, 0 or empty.
	offKeys = []string{"vlan", "preserveDefaultVlan", "macspoofchk", "enabledad", "disableContainerInterface", "conditionsV4", "conditionsV6"}
)

// readBuiltin notes in a bridge or portmap entry whether the builtin driver can serve it.
func (d *Delegate) readBuiltin(r Reader, n *Network) {
	switch d.Type {
	case TypePortmap:
		d.Unimplemented = strayKey(r, entryKeys, portmapKeys)
	case TypeBridge:
		// The stock plugin judges the values in an entry that goes to it.
		var fault error
		port, stray := readBridgePort(Reader{r.Object, r.path, &fault}, d, n)
		if d.Unimplemented = stray; stray == "" {
			d.Link.Port, *r.err = port, cmp.Or(*r.err, fault)
		}
	}
}

// strayKey returns the field of the first key that is in none of the lists, or "".
func strayKey(r Reader, lists ...[]string) string {
	for _, key := range slices.Sorted(maps.Keys(r.Object)) {
		value := string(r.Object[key])
		off := value == "null" || (among(offKeys, key) && slices.Contains([]string{"false", "0", "[]"}, value))
		if !off && !slices.ContainsFunc(lists, func(keys []string) bool { return among(keys, key) }) {
			return fmt.Sprintf("%s%.60s", r.path, key)
		}
	}
	return ""
}

// readBridgePort returns what is the same for every container, or else the field that
// the builtin driver does not implement.
func readBridgePort(r Reader, d *Delegate, n *Network) (port *model.BridgePort, stray string) {
	l := d.Link
	port = &model.BridgePort{
		Bridge: l.Bridge, Hairpin: l.Hairpin, Isolated: l.Isolated, Promisc: l.Promisc, Gateway: l.Gateway,
		ForceAddress: Read(r, "forceAddress", false), DefaultRoute: Read(r, "isDefaultGateway", false),
	}
	if dns := Read[*types.DNS](r, "dns", nil); dns != nil && (dns.Nameservers != nil || dns.Search != nil || dns.Options != nil || dns.Domain != "") {
		port.DNS = dns
	}
	switch stray = strayKey(r, entryKeys, bridgeKeys); {
	case stray != "" || l.IPAM.Type == "":
		return port, stray
	case l.IPAM.Type != HostLocal:
		return nil, r.path + "ipam.type"
	case Read[Object](r, "runtimeConfig", nil).Has("ipRanges"):
		return nil, r.path + "runtimeConfig.ipRanges"
	}
	ipam := r.Child("ipam", Read[Object](r, "ipam", nil))
	stray, port.ResolvConf = strayKey(ipam, hostLocalKeys, rangeKeys), Read(ipam, "resolvConf", "")
	// readIPAM has put the ranges of all sets in one list, in this order.
	ranges := l.IPAM.Ranges
	addSet := func(r Reader, key string, size int) {
		set := ranges[:min(size, len(ranges))]
		if len(set) == 0 || slices.ContainsFunc(set, func(o model.Range) bool { return o.First.Is4() != set[0].First.Is4() }) {
			r.Failf(key, "a set needs ranges of one IP family").Fixf("give IPv4 and IPv6 a list each")
		}
		if slices.ContainsFunc(set, func(o model.Range) bool { return !o.Subnet.Contains(o.Gateway) }) {
			stray = cmp.Or(stray, r.path+key+".gateway") // releases of host-local differ on one outside the subnet
		}
		port.RangeSets, ranges = append(port.RangeSets, set), ranges[len(set):]
	}
	addSets := func(r Reader, key string) {
		for i, set := range Read[[][]Object](r, key, nil) {
			for j, o := range set {
				stray = cmp.Or(stray, strayKey(r.Child(fmt.Sprintf("%s[%d][%d]", key, i, j), o), rangeKeys))
			}
			addSet(r, fmt.Sprintf("%s[%d]", key, i), len(set))
		}
	}
	if d.Declares(capIPRanges) {
		addSets(Reader{n.Runtime, "runtimeConfig.", r.err}, "ipRanges")
	}
	if ipam.Has("subnet") {
		addSet(r, "ipam", 1)
	}
	addSets(ipam, "ranges")
	for i, o := range Read[[]Object](ipam, "routes", nil) {
		item := ipam.Child(fmt.Sprintf("routes[%d]", i), o)
		stray, port.Routes = cmp.Or(stray, strayKey(item, routeKeys)), append(port.Routes, readRoute(item))
	}
	return port, stray
}

func readRoute(r Reader) *types.Route {
	route := &types.Route{
		MTU: Read(r, "mtu", 0), AdvMSS: Read(r, "advmss", 0), Priority: Read(r, "priority", 0),
	}
	for key, field := range map[string]**int{"table": &route.Table, "scope": &route.Scope} {
		if r.Has(key) {
			*field = new(Read(r, key, 0))
		}
	}
	text := Read(r, "dst", "")
	if dst, err := netip.ParsePrefix(text); err == nil {
		route.Dst = *model.IPNet(dst)
	} else {
		r.Failf("dst", "%.60q is not a CIDR", text).Fixf(`write it like "0.0.0.0/0"`)
	}
	if text = Read(r, "gw", ""); text != "" {
		if route.GW = net.ParseIP(text); route.GW == nil {
			r.Failf("gw", "%.60q is not an IP address", text).Fixf("give the router's, or leave it out for the gateway")
		}
	}
	return route
}

// PortRequest returns the MAC and the addresses that the stock bridge and host-local
// plugins would find in this input. The MAC is nil if there is none.
func PortRequest(entry, runtime Object, args Args) (mac net.HardwareAddr, addrs []netip.Addr, err error) {
	raw, _ := entry.Lookup("args")
	n := Network{Runtime: maps.Clone(runtime), Args: raw}
	n.Runtime.Delete("portMappings")
	req, err := n.Request("")
	// The last of these that has a MAC counts.
	text, field := args.Get("MAC"), "CNI_ARGS MAC"
	for _, r := range []Reader{conventions(raw, &err), {runtime, "runtimeConfig.", &err}} {
		if given := Read(r, "mac", ""); given != "" {
			text, field = given, r.path+"mac"
		}
	}
	if text == "" || err != nil {
		return nil, req.Addrs, err
	}
	const ethernet, multicast = 6, 1
	if mac, _ = net.ParseMAC(text); len(mac) != ethernet || mac[0]&multicast != 0 || slices.Max(mac) == 0 {
		return nil, nil, Faultf(field, "%.60q is not a unicast MAC", text).Fixf(`write it like "02:00:00:00:00:05"`)
	}
	return mac, req.Addrs, nil
}

// BuiltinServes reports whether all that the stock bridge plugin makes of this input
// is what the builtin driver could have made. Masquerade rules of its own are not.
func BuiltinServes(input []byte) bool {
	entry, err := ParseObject(input)
	d := readDelegate(Reader{entry, "", &err}, &Network{Builtin: true})
	return err == nil && d.Link != nil && d.Link.Port != nil && !d.Link.Masquerade
}
