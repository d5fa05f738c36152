package services

import (
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// Key is the feature's key in a conflist.
const Key = "services"

const (
	defaultDomain = "service.nomad"
	mostUpstreams = 8
)

// Settings is the value of the key, with its defaults filled in.
type Settings struct {
	// Ranges are where service addresses come from: one of IPv4, and then one of IPv6. A range is in force
	// only if a network with the key has that family.
	Ranges []netip.Prefix
	// Domain is in lower case, and has no dot at either end.
	Domain string
	// Upstreams is empty for the host's own resolvers.
	Upstreams []netip.AddrPort
	// Nomad is nil if the key does not say how to reach it.
	Nomad *config.NomadAPI
}

// Key implements config.Settings.
func (*Settings) Key() string { return Key }

// SettingsOf returns a configuration's settings, or nil if it lacks the key.
func SettingsOf(cfg *config.Network) *Settings { return config.SettingsOf[*Settings](cfg) }

// Keys implements config.Extension.
func (Feature) Keys() []string { return []string{Key} }

// ReadKeys implements config.Extension.
func (Feature) ReadKeys(top config.Reader, n *config.Network) {
	if !top.Has(Key) {
		return
	}
	r := top.StrictChild(Key, "ranges", "domain", "upstreams", "nomad")
	s := &Settings{Ranges: readRanges(r), Domain: readDomain(r), Upstreams: readUpstreams(r)}
	if r.Has("nomad") {
		api := config.ReadNomadAPI(r)
		s.Nomad = &api
	}
	n.AddSettings(s)
	n.Nameserver = &model.Nameserver{Domain: s.Domain, Upstreams: s.Upstreams}
	n.Virtual = s.Ranges
	n.Kernel.NFTables = true
	n.Kernel.BridgeFilter = true
}

// CheckKeys implements config.Extension. What depends on the delegates is left to CheckPlan.
func (Feature) CheckKeys(config.Reader, *config.Network) {}

func defaultRange(family model.Family) netip.Prefix {
	if family == model.IPv4 {
		return netip.MustParsePrefix("172.26.128.0/18")
	}
	return netip.MustParsePrefix("fd6e:6f6d:6164:5300::/64")
}

// readRanges returns one range of each family.
func readRanges(r config.Reader) (ranges []netip.Prefix) {
	const key = "ranges"
	given := map[model.Family]netip.Prefix{}
	for _, text := range config.Read[[]string](r, key, nil) {
		prefix := config.ParseSubnet(r, key, text)
		family := model.FamilyOf(prefix.Addr())
		switch {
		case !prefix.Addr().IsGlobalUnicast():
			r.Failf(key, "%s is reserved", prefix).Fixf("choose a private range, like %q", defaultRange(family))
		case given[family].IsValid():
			r.Failf(key, "has two IPv%d ranges", family).Fixf("give at most one of each family")
		}
		given[family] = prefix
	}
	for _, family := range model.Families {
		prefix, ok := given[family]
		if !ok {
			prefix = defaultRange(family)
		}
		ranges = append(ranges, prefix)
	}
	return ranges
}

func readDomain(r config.Reader) string {
	const (
		key = "domain"
		// A name has 253 characters, and a service and a namespace may take 64 each.
		longest = 100
	)
	text := config.Read(r, key, defaultDomain)
	domain := strings.ToLower(strings.TrimSuffix(text, "."))
	if len(domain) > longest || slices.ContainsFunc(strings.Split(domain, "."), isNoLabel) {
		r.Failf(key, "%.60q is not a domain of at most %d characters", text, longest).Fixf("write it like %q", defaultDomain)
	}
	return domain
}

func isNoLabel(label string) bool {
	const longest = 63
	hasOtherCharacters := strings.Trim(label, "abcdefghijklmnopqrstuvwxyz0123456789-") != ""
	return label == "" || len(label) > longest || hasOtherCharacters || strings.Trim(label, "-") != label
}

func readUpstreams(r config.Reader) (upstreams []netip.AddrPort) {
	const key = "upstreams"
	for _, text := range config.Read[[]string](r, key, nil) {
		upstream, _ := netip.ParseAddrPort(text)
		if addr, err := netip.ParseAddr(text); err == nil {
			upstream = netip.AddrPortFrom(addr, model.DNSPort)
		}
		addr := upstream.Addr().Unmap()
		if !addr.IsValid() || addr.IsUnspecified() || addr.IsMulticast() || upstream.Port() == 0 {
			r.Failf(key, "%.60q is not the address of a resolver", text).Fixf(`write it like "192.0.2.53" or "127.0.0.1:8600"`)
		}
		upstreams = append(upstreams, netip.AddrPortFrom(addr, upstream.Port()))
	}
	if len(upstreams) > mostUpstreams {
		r.Failf(key, "has %d addresses", len(upstreams)).Fixf("give at most %d", mostUpstreams)
	}
	return upstreams
}
