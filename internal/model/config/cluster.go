package config

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/model"
)

const (
	vxlanPort = 4789
	// Smaller VNIs are those that people choose, such as flannel's 1 and Swarm's from 4096 on.
	leastDerivedVNI, greatestVNI = 1 << 16, 1<<24 - 1
)

// Cluster is the "cluster" key, with its defaults filled in.
type Cluster struct {
	model.Cluster
	// Interface is empty for the link of the default route.
	Interface string
	Nomad     NomadAPI
	// PolicyVariable is the path of the Nomad Variable whose text the agent keeps in the
	// network's policy file, or empty.
	PolicyVariable string
}

// NomadAPI says how the agent reaches Nomad.
type NomadAPI struct {
	Address, TokenFile, Namespace         string
	CAFile, CertFile, KeyFile, ServerName string
}

func readCluster(r reader, n *Network) *Cluster {
	if !r.Has("cluster") {
		return nil
	}
	r = r.closed("cluster", "ranges", "nomad", "interface", "tunnel", "vni", "port", "policyVariable")
	sum := sha256.Sum256([]byte(n.Name))
	derived := leastDerivedVNI + int(binary.BigEndian.Uint32(sum[:])%(greatestVNI+1-leastDerivedVNI))
	c := &Cluster{
		Cluster: model.Cluster{
			Ranges: readClusterRanges(r),
			Tunnel: choose(r, "tunnel", model.TunnelAuto, model.TunnelAuto, model.TunnelAlways, model.TunnelNever),
			VNI:    uint32(readPositive(r, "vni", derived, greatestVNI)),
			Port:   uint16(readPositive(r, "port", vxlanPort, 1<<16-1)),
			Policy: n.PolicyFile != "",
		},
		Interface:      linkName(r, "interface", ""),
		Nomad:          readNomadAPI(r.closed("nomad", "address", "tokenFile", "namespace", "tls")),
		PolicyVariable: read(r, "policyVariable", ""),
	}
	const longestPath, pathCharacters = 128, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_~/"
	switch path := c.PolicyVariable; {
	case path == "":
	case len(path) > longestPath || strings.Trim(path, pathCharacters) != "" || slices.Contains(strings.Split(path, "/"), ""):
		r.failf("policyVariable", "%.60q is not the path of a Nomad Variable", path).fixf(`write it like "network/policy"`)
	case !c.Policy:
		r.failf("policyVariable", "has no file to be kept in").fixf(`set "policyFile" beside "cluster"`)
	}
	if len(c.Ranges) == 0 {
		return nil
	}
	return c
}

// closed returns the reader of an object that may have no other keys than these.
func (r reader) closed(key string, known ...string) reader {
	r = r.child(key, read[Object](r, key, nil))
	r.checkKnown(known...)
	return r
}

func (r reader) checkKnown(known ...string) {
	seen := map[string]string{}
	for _, key := range slices.Sorted(maps.Keys(r.Object)) {
		lower, field := strings.ToLower(key), fmt.Sprintf("%.60s", key)
		switch {
		case seen[lower] != "":
			r.failf(field, "also given as %q", seen[lower]).fixf("keep one")
		case among(known, key):
		case lower == "token" || lower == "secretid":
			r.failf(field, "a conflist is no place for a secret").fixf("put the token in a file, and name that in cluster.nomad.tokenFile")
		case Nearest(key, known) != "":
			r.failf(field, "unknown key").fixf("did you mean %q?", Nearest(key, known))
		default:
			r.failf(field, "unknown key").fixf("use one of %s", strings.Join(known, ", "))
		}
		seen[lower] = key
	}
}

func readPositive(r reader, key string, fallback, greatest int) int {
	value := read(r, key, fallback)
	if value < 1 || value > greatest {
		r.failf(key, "%d is out of range", value).fixf("use 1 to %d, or leave it out", greatest)
	}
	return value
}

func readClusterRanges(r reader) (ranges []model.ClusterRange) {
	list := read[[]Object](r, "ranges", nil)
	if len(list) == 0 || len(list) > len(model.Families) {
		r.failf("ranges", "needs an IPv4 range, an IPv6 range or one of each").fixf(`write it like [{"subnet": "10.64.0.0/12", "nodePrefix": 24}]`)
		return nil
	}
	for i, o := range list {
		item := r.child(fmt.Sprintf("ranges[%d]", i), o)
		item.checkKnown("subnet", "nodePrefix")
		subnet := parseSubnet(item, "subnet", read(item, "subnet", ""))
		bits, longest := read(item, "nodePrefix", 0), subnet.Addr().BitLen()-2
		switch {
		case !subnet.Addr().IsGlobalUnicast():
			item.failf("subnet", "%s is reserved", subnet).fixf(`choose a private range, like "10.64.0.0/12"`)
		case subnet.Bits() == longest:
			item.failf("subnet", "%s has no room for two nodes", subnet).fixf("use a larger range")
		case !item.Has("nodePrefix"):
			item.failf("nodePrefix", "is missing").fixf("give the length of each node's subnet, from %d to %d", subnet.Bits()+1, longest)
		case bits <= subnet.Bits() || bits > longest:
			item.failf("nodePrefix", "%s cannot be cut into subnets of /%d", subnet, bits).fixf("use %d to %d", subnet.Bits()+1, longest)
		case i > 0 && ranges[0].Subnet.Addr().Is4() == subnet.Addr().Is4():
			r.failf("ranges", "has two IPv%d ranges", model.FamilyOf(subnet.Addr())).fixf("give at most one of each family")
		}
		ranges = append(ranges, model.ClusterRange{Subnet: subnet, NodePrefix: bits})
	}
	slices.SortFunc(ranges, func(a, b model.ClusterRange) int { return a.Subnet.Compare(b.Subnet) })
	return ranges
}

func readNomadAPI(r reader) NomadAPI {
	file := func(r reader, key string) string {
		path := read(r, key, "")
		if path != "" && !filepath.IsAbs(path) {
			r.failf(key, "%.60q is relative", path).fixf("give an absolute path")
		}
		return path
	}
	tls := r.closed("tls", "caFile", "certFile", "keyFile", "serverName")
	api := NomadAPI{CAFile: file(tls, "caFile"), CertFile: file(tls, "certFile"), KeyFile: file(tls, "keyFile"), ServerName: read(tls, "serverName", "")}
	local := "https://127.0.0.1:4646"
	if api == (NomadAPI{}) {
		local = "http://127.0.0.1:4646"
	}
	api.Address, api.Namespace = cmp.Or(read(r, "address", ""), local), cmp.Or(read(r, "namespace", ""), "default")
	api.TokenFile = file(r, "tokenFile")
	return api
}
