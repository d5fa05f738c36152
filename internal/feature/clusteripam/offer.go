package clusteripam

import (
	"cmp"
	"encoding/json"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/plugins/plugins/ipam/host-local/backend/allocator"
	"go4.org/netipx"

	"nomad-bridge-cni/internal/feature/clusteripam/pool"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
)

// offer is what the network has to give, which an ADD needs beyond Config.
type offer struct {
	version string
	sets    []pool.Set
	routes  []*types.Route
	// fixed holds the addresses of args.cni.ips and the ips capability.
	fixed   []netip.Addr
	timeout time.Duration
}

var (
	ipamKeys = []string{
		"type", "address", "tokenFile", "namespace", "tls", "timeout", "probeTime",
		"ranges", "routes", "dataDir", "subnet", "rangeStart", "rangeEnd", "gateway",
	}
	tlsKeys = []string{"caFile", "certFile", "keyFile", "serverName"}
)

func checkKeys(prefix string, object map[string]json.RawMessage, known []string) error {
	for _, key := range slices.Sorted(maps.Keys(object)) {
		lower := strings.ToLower(key)
		switch {
		case slices.Contains(known, key):
		case lower == "token" || lower == "secretid":
			return cnierr.Config.Errorf("%s%s: a conflist is no place for a secret; "+
				"put the token in a file, and name that in ipam.tokenFile", prefix, key)
		default:
			return cnierr.Config.Errorf("%s%.40s: unknown key; use one of %s", prefix, key, strings.Join(known, ", "))
		}
	}
	return nil
}

// offer reads and checks the whole configuration.
func (c *Config) offer() (*offer, error) {
	var keys struct {
		IPAM map[string]json.RawMessage `json:"ipam"`
	}
	var doc struct {
		IPAM struct {
			TLS     map[string]json.RawMessage `json:"tls"`
			Timeout string                     `json:"timeout"`
		} `json:"ipam"`
	}
	var stock allocator.Net
	err := cmp.Or(json.Unmarshal(c.input, &keys), json.Unmarshal(c.input, &doc), json.Unmarshal(c.input, &stock))
	if err != nil {
		return nil, explain(err)
	}
	err = cmp.Or(checkKeys("ipam.", keys.IPAM, ipamKeys), checkKeys("ipam.tls.", doc.IPAM.TLS, tlsKeys), c.checkConnection())
	if err != nil {
		return nil, err
	}
	if asksForNull(stock) {
		return nil, cnierr.Config.Errorf("ips: null is not an address; remove it")
	}
	// The library is not given CNI_ARGS, since it refuses all of them for one key that it does not know.
	ipam, version, err := allocator.LoadIPAMConfig(c.input, "")
	if err != nil {
		return nil, cnierr.Config.Errorf(`ipam.ranges: %w; write them as for host-local, like [[{"subnet": "192.0.2.0/24"}]]`, err)
	}
	if slices.Contains(ipam.Routes, nil) {
		return nil, cnierr.Config.Errorf(`ipam.routes: null is not a route; write one like {"dst": "0.0.0.0/0"}`)
	}
	timeout, err := parseTimeout(doc.IPAM.Timeout)
	if err != nil {
		return nil, err
	}
	if _, err := c.link.probeTime(); err != nil {
		return nil, err
	}
	o := &offer{version: version, routes: ipam.Routes, timeout: timeout}
	for _, ranges := range ipam.Ranges {
		o.sets = append(o.sets, setOf(ranges))
	}
	for _, ip := range ipam.IPArgs {
		o.fixed = append(o.fixed, addrOf(ip))
	}
	return o, nil
}

// asksForNull reports whether the ips capability or args.cni.ips has a null in its list.
func asksForNull(stock allocator.Net) bool {
	if slices.Contains(stock.RuntimeConfig.IPs, nil) {
		return true
	}
	return stock.Args != nil && stock.Args.A != nil && slices.Contains(stock.Args.A.IPs, nil)
}

func parseTimeout(text string) (time.Duration, error) {
	if text == "" {
		return defaultTimeout, nil
	}
	timeout, err := time.ParseDuration(text)
	if err != nil || timeout <= 0 {
		return 0, cnierr.Config.Errorf(`ipam.timeout: %.40q is not a time above zero; write it like "5s"`, text)
	}
	return timeout, nil
}

func setOf(ranges allocator.RangeSet) (set pool.Set) {
	for _, r := range ranges {
		subnet, _ := netipx.FromStdIPNet((*net.IPNet)(&r.Subnet)) // the allocator has checked it
		set = append(set, model.Range{Subnet: subnet, First: addrOf(r.RangeStart), Last: addrOf(r.RangeEnd), Gateway: addrOf(r.Gateway)})
	}
	return set
}

func addrOf(ip net.IP) netip.Addr {
	addr, _ := netipx.FromStdIP(ip)
	return addr
}
