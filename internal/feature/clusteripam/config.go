package clusteripam

import (
	"cmp"
	"encoding/json"
	"errors"
	"maps"
	"net"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/utils"
	"github.com/containernetworking/plugins/plugins/ipam/host-local/backend/allocator"
	"go4.org/netipx"

	"nomad-bridge-cni/internal/feature/clusteripam/journal"
	"nomad-bridge-cni/internal/feature/clusteripam/pool"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad"
)

// PluginName is the plugin's binary and its ipam.type.
const PluginName = "nomad-cluster-ipam"

// defaultTimeout outlasts most elections of a new leader.
const defaultTimeout = 5 * time.Second

// Config is the part of an interface plugin's configuration that every command
// needs. The ranges are read apart, so that a fault in them cannot fail a DEL.
type Config struct {
	Network string
	Journal journal.Dir
	Nomad   nomad.Config

	input []byte
	// mistyped is a key of the wrong type. Like any other fault, it must not fail a DEL.
	mistyped error
}

// ParseConfig reads an interface plugin's configuration.
func ParseConfig(input []byte) (*Config, error) {
	var doc struct {
		Name string `json:"name"`
		IPAM struct {
			nomad.Config
			DataDir string `json:"dataDir"`
		} `json:"ipam"`
	}
	mistyped := json.Unmarshal(input, &doc)
	if _, partly := errors.AsType[*json.UnmarshalTypeError](mistyped); mistyped != nil && !partly {
		return nil, cnierr.Decode.Errorf("read the configuration: %w", mistyped)
	}
	if err := utils.ValidateNetworkName(doc.Name); err != nil {
		return nil, cnierr.Config.Errorf("name: %s; use letters, digits, dots, dashes and underscores", err.Msg)
	}
	// host-local would take files in <dataDir>/<name> for its own.
	dir := filepath.Join(cmp.Or(doc.IPAM.DataDir, config.DataDir), doc.Name+"@cluster")
	c := &Config{Network: doc.Name, Journal: journal.Dir(dir), Nomad: doc.IPAM.Config, input: input, mistyped: explain(mistyped)}
	c.Nomad.Namespace = cmp.Or(c.Nomad.Namespace, "default")
	if c.Nomad.TLS != (nomad.TLS{}) {
		c.Nomad.Address = cmp.Or(c.Nomad.Address, "https://127.0.0.1:4646")
	}
	c.Nomad.Address = cmp.Or(c.Nomad.Address, "http://127.0.0.1:4646")
	return c, nil
}

// explain words an error of json.Unmarshal by the conflist's keys, not by Go's types.
func explain(err error) error {
	if err == nil {
		return nil
	}
	if mistyped, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		key := strings.Replace(mistyped.Field, ".Config.", ".", 1) // the embedded nomad.Config
		return cnierr.Config.Errorf("%s: a JSON %s is the wrong type here; docs/cluster-ipam.md describes the keys", key, mistyped.Value)
	}
	return cnierr.Config.Errorf("ipam: %w", err)
}

func (c *Config) checkConnection() error {
	switch err := c.Nomad.CheckAddress(); {
	case c.mistyped != nil:
		return c.mistyped
	case err != nil:
		return err
	}
	return nil
}

// offer is what an ADD needs beyond Config.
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
		"type", "address", "tokenFile", "namespace", "tls", "timeout",
		"ranges", "routes", "dataDir", "subnet", "rangeStart", "rangeEnd", "gateway",
	}
	tlsKeys = []string{"caFile", "certFile", "keyFile", "serverName"}
)

func checkKeys(prefix string, object map[string]json.RawMessage, known []string) error {
	for _, key := range slices.Sorted(maps.Keys(object)) {
		switch lower := strings.ToLower(key); {
		case slices.Contains(known, key):
		case lower == "token" || lower == "secretid":
			return cnierr.Config.Errorf("%s%s: a conflist is no place for a secret; put the token in a file, and name that in ipam.tokenFile", prefix, key)
		default:
			return cnierr.Config.Errorf("%s%.40s: unknown key; use one of %s", prefix, key, strings.Join(known, ", "))
		}
	}
	return nil
}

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
	if err := cmp.Or(json.Unmarshal(c.input, &keys), json.Unmarshal(c.input, &doc), json.Unmarshal(c.input, &stock)); err != nil {
		return nil, explain(err)
	}
	if err := cmp.Or(checkKeys("ipam.", keys.IPAM, ipamKeys), checkKeys("ipam.tls.", doc.IPAM.TLS, tlsKeys), c.checkConnection()); err != nil {
		return nil, err
	}
	if slices.Contains(stock.RuntimeConfig.IPs, nil) || (stock.Args != nil && stock.Args.A != nil && slices.Contains(stock.Args.A.IPs, nil)) {
		return nil, cnierr.Config.Errorf("ips: null is not an address; remove it")
	}
	// CNI_ARGS is withheld: the library refuses all of it for one key that it does not know.
	ipam, version, err := allocator.LoadIPAMConfig(c.input, "")
	if err != nil {
		return nil, cnierr.Config.Errorf(`ipam.ranges: %w; write them as for host-local, like [[{"subnet": "192.0.2.0/24"}]]`, err)
	}
	if slices.Contains(ipam.Routes, nil) {
		return nil, cnierr.Config.Errorf(`ipam.routes: null is not a route; write one like {"dst": "0.0.0.0/0"}`)
	}
	o := &offer{version: version, routes: ipam.Routes, timeout: defaultTimeout}
	if doc.IPAM.Timeout != "" {
		if o.timeout, err = time.ParseDuration(doc.IPAM.Timeout); err != nil || o.timeout <= 0 {
			return nil, cnierr.Config.Errorf(`ipam.timeout: %.40q is not a time above zero; write it like "5s"`, doc.IPAM.Timeout)
		}
	}
	for _, ranges := range ipam.Ranges {
		var set pool.Set
		for _, r := range ranges {
			subnet, _ := netipx.FromStdIPNet((*net.IPNet)(&r.Subnet)) // the allocator has checked it
			set = append(set, model.Range{Subnet: subnet, First: addrOf(r.RangeStart), Last: addrOf(r.RangeEnd), Gateway: addrOf(r.Gateway)})
		}
		o.sets = append(o.sets, set)
	}
	for _, ip := range ipam.IPArgs {
		o.fixed = append(o.fixed, addrOf(ip))
	}
	return o, nil
}

func addrOf(ip net.IP) netip.Addr {
	addr, _ := netipx.FromStdIP(ip)
	return addr
}
