package cluster

import (
	"fmt"
	"math"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/feature/cluster/overlay"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// Key is the feature's key in a conflist.
const Key = "cluster"

// policyKey is the policy's key. With it a node has all others list their containers.
const policyKey = "policyFile"

// Settings is the value of the key, with its defaults filled in.
type Settings struct {
	topology.Cluster
	// Interface is empty if the agent is to choose the link.
	Interface string
	// Address is the one that peers are to use, if it is valid. Advertised takes it from Nomad's configuration instead.
	Address    netip.Addr
	Advertised bool
	Nomad      config.NomadAPI
	// PolicyVariable is the path of a Nomad Variable, or empty. The agent keeps its text in PolicyFile.
	PolicyVariable, PolicyFile string
}

// Key implements config.Settings.
func (*Settings) Key() string { return Key }

// SettingsOf returns a configuration's settings, or nil if it is not that of a cluster network.
func SettingsOf(cfg *config.Network) *Settings { return config.SettingsOf[*Settings](cfg) }

// Keys implements config.Extension.
func (Feature) Keys() []string { return []string{Key} }

// ReadKeys implements config.Extension.
func (Feature) ReadKeys(top config.Reader, n *config.Network) {
	if !top.Has(Key) {
		return
	}
	r := top.StrictChild(Key, "ranges", "nomad", "interface", "address", "tunnel", "vni", "port", "policyVariable")
	s := &Settings{}
	s.Ranges = readRanges(r)
	s.Tunnel = config.Choose(r, "tunnel", topology.TunnelAuto, overlay.Tunnels()...)
	s.VNI = uint32(readPositive(r, "vni", overlay.DefaultVNI(n.Name), overlay.GreatestVNI))
	s.Port = uint16(readPositive(r, "port", int(overlay.DefaultPort(s.Tunnel)), math.MaxUint16))
	s.Interface = config.ReadLinkName(r, "interface", "")
	s.Address, s.Advertised = readAddress(r, s.Cluster)
	s.Nomad = config.ReadNomadAPI(r)
	s.PolicyVariable = readPolicyVariable(r, top.Has(policyKey))
	if top.Has(policyKey) {
		s.PolicyFile = filepath.Clean(config.Read(top, policyKey, ""))
	}
	if len(s.Ranges) == 0 {
		return
	}
	n.AddSettings(s)
	n.Spans = s.Prefixes()
	n.DefaultBridge = topology.BridgeName(n.Name)
	n.Kernel.NFTables = true
	if transport := overlay.TransportOf(s.Tunnel); transport != nil {
		n.Kernel.LinkKinds = append(n.Kernel.LinkKinds, transport.Traits().Modules...)
	}
}

func readPositive(r config.Reader, key string, fallback, greatest int) int {
	value := config.Read(r, key, fallback)
	if value < 1 || value > greatest {
		r.Failf(key, "%d is out of range", value).Fixf("use 1 to %d, or leave it out", greatest)
	}
	return value
}

// fromAdvertise is the value of the key "address" that stands for the address in Nomad's advertise block.
const fromAdvertise = "advertise"

func readAddress(r config.Reader, c topology.Cluster) (addr netip.Addr, advertised bool) {
	const key = "address"
	text := strings.TrimSpace(config.Read(r, key, ""))
	if text == "" || strings.EqualFold(text, fromAdvertise) {
		return addr, text != ""
	}
	addr, err := netip.ParseAddr(text)
	switch {
	case strings.Contains(text, "://"):
		r.Failf(key, "is a URL, and not this node's IP address").Fixf("put the address of Nomad's API in cluster.nomad.address")
	case err != nil:
		r.Failf(key, "%.60q is not an IP address", text).
			Fixf(`write it like "203.0.113.5", with no port or prefix length, or write %q for the one that Nomad advertises`, fromAdvertise)
	case !c.CanBeOwn(addr):
		r.Failf(key, "%.60q is not a unicast address outside the ranges", text).Fixf("give the one at which the other nodes reach this one")
	}
	return addr, false
}

func readPolicyVariable(r config.Reader, hasPolicyFile bool) string {
	const (
		key            = "policyVariable"
		longestPath    = 128
		pathCharacters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_~/"
	)
	path := config.Read(r, key, "")
	hasEmptyPart := slices.Contains(strings.Split(path, "/"), "")
	hasOtherCharacters := strings.Trim(path, pathCharacters) != ""
	switch {
	case path == "":
	case len(path) > longestPath || hasOtherCharacters || hasEmptyPart:
		r.Failf(key, "%.60q is not the path of a Nomad Variable", path).Fixf(`write it like "network/policy"`)
	case !hasPolicyFile:
		r.Failf(key, "has no file to be kept in").Fixf(`set "policyFile" beside "cluster"`)
	}
	return path
}

func readRanges(r config.Reader) (ranges []topology.Range) {
	list := config.Read[[]config.Object](r, "ranges", nil)
	if len(list) == 0 || len(list) > len(model.Families) {
		r.Failf("ranges", "needs an IPv4 range, an IPv6 range or one of each").
			Fixf(`write it like [{"subnet": "10.64.0.0/12", "nodePrefix": 24}]`)
		return nil
	}
	for i, o := range list {
		next := readRange(r.Child(fmt.Sprintf("ranges[%d]", i), o))
		family := model.FamilyOf(next.Subnet.Addr())
		if i > 0 && model.FamilyOf(ranges[0].Subnet.Addr()) == family {
			r.Failf("ranges", "has two IPv%d ranges", family).Fixf("give at most one of each family")
		}
		ranges = append(ranges, next)
	}
	slices.SortFunc(ranges, func(a, b topology.Range) int { return a.Subnet.Compare(b.Subnet) })
	return ranges
}

func readRange(r config.Reader) topology.Range {
	r.CheckKnown("subnet", "nodePrefix")
	subnet := config.ParseSubnet(r, "subnet", config.Read(r, "subnet", ""))
	bits := config.Read(r, "nodePrefix", 0)
	longest := subnet.Addr().BitLen() - 2 // a node's subnet needs room for a gateway and a container
	switch {
	case !subnet.Addr().IsGlobalUnicast():
		r.Failf("subnet", "%s is reserved", subnet).Fixf(`choose a private range, like "10.64.0.0/12"`)
	case subnet.Bits() == longest:
		r.Failf("subnet", "%s has no room for two nodes", subnet).Fixf("use a larger range")
	case !r.Has("nodePrefix"):
		r.Failf("nodePrefix", "is missing").Fixf("give the length of each node's subnet, from %d to %d", subnet.Bits()+1, longest)
	case bits <= subnet.Bits() || bits > longest:
		r.Failf("nodePrefix", "%s cannot be cut into subnets of /%d", subnet, bits).Fixf("use %d to %d", subnet.Bits()+1, longest)
	}
	return topology.Range{Subnet: subnet, NodePrefix: bits}
}
