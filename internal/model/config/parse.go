package config

import (
	"cmp"
	"encoding/json"
	"net/netip"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/pkg/chain"
)

// Parse validates a plugin configuration. If its only fault is a mistyped key,
// the Network is returned with the error, so that DEL can go on.
func (schema Schema) Parse(data []byte) (*Network, error) {
	o, err := ParseObject(data)
	if err != nil {
		return nil, err
	}
	return schema.FromObject(o)
}

// FromObject is Parse for a document that is already decoded.
func (schema Schema) FromObject(o Object) (*Network, error) {
	r := newReader(o, "")
	n := readSimpleKeys(r)
	if r.fault() == nil && !slices.Contains(chain.Versions(), n.CNIVersion) {
		fault := Faultf("cniVersion", "%q is not supported", n.CNIVersion).Fixf("use one of %s", strings.Join(chain.Versions(), ", "))
		return nil, cnierr.Version.Wrap(fault)
	}
	if !isName(n.Name, maxName) {
		r.Failf("name", "%.60q is not a network name", n.Name).Fixf("use up to %d letters, digits, dots, dashes and underscores", maxName)
	}
	for _, extension := range schema {
		extension.ReadKeys(r, n)
	}
	n.readDNS(r)
	n.Delegates = readDelegates(r, n)

	r.checkDepth(1)
	n.crossCheck(r)
	for _, extension := range schema {
		extension.CheckKeys(r, n)
	}
	warnings, typo := schema.checkSpelling(o)
	if r.fault() != nil {
		// A mistyped key explains other faults, so it is the one to report.
		return nil, cmp.Or(typo, r.fault())
	}

	n.Warnings = append(n.Warnings, warnings...)
	n.warnOfIdleKeys(r)
	return n, typo
}

// readSimpleKeys reads the keys that depend on no other.
func readSimpleKeys(r Reader) *Network {
	n := &Network{
		Name:         Read(r, "name", ""),
		CNIVersion:   Read(r, "cniVersion", ""),
		AdminChain:   DefaultAdminChain,
		Options:      readOptions(r),
		Advertise:    ReadLinkName(r, "advertise", ""),
		Backend:      readBackend(r, "backend"),
		PortConflict: Choose(r, "portConflict", SpareHost, Newest, Refuse),
		Ingress:      Choose(r, "ingress", "", model.IngressOpen, model.IngressPublished),
		AllowFrom:    readAllowFrom(r),
		MTUFrom:      ReadLinkName(r, "mtuFrom", ""),
		HostAccess:   readHostAccess(r),
		Masquerade:   readMasquerade(r),
		Builtin:      Read(r, "builtin", false),
		Capabilities: Read[map[string]bool](r, "capabilities", nil),
		Runtime:      Read[Object](r, "runtimeConfig", nil),
		Valid:        readValidAttachments(r),
	}
	n.Args, _ = r.Lookup("args")
	if prev, ok := r.Lookup("prevResult"); ok {
		n.PrevResult = prev
	}
	return n
}

// readValidAttachments reads GC's list, which runtimes send under either of two keys.
func readValidAttachments(r Reader) []types.GCAttachment {
	underOtherKey := Read[[]types.GCAttachment](r, "cni.dev/attachments", nil)
	return Read(r, "cni.dev/valid-attachments", underOtherKey)
}

func readBackend(r Reader, key string) model.Backend {
	return Choose(r, key, "", model.IPTables, model.NFTables)
}

func readAllowFrom(r Reader) []netip.Prefix {
	list := Read[[]string](r, "allowFrom", nil)
	if list == nil {
		return nil
	}
	if len(list) == 0 || len(list) > MaxPrefixes {
		r.Failf("allowFrom", "give 1 to %d CIDRs, or leave the key out to allow anyone", MaxPrefixes)
		return nil
	}
	return parsePrefixes(r, "allowFrom", list)
}

func readHostAccess(entry Reader) *HostAccess {
	r := entry.readChild("hostAccess")
	if r.Object == nil {
		return nil
	}
	for key := range r.Object {
		if !strings.EqualFold(key, "address") {
			r.Failf(key, "unknown key").Fixf(`did you mean "address"?`)
		}
	}
	access := &HostAccess{}
	for _, text := range readListOrCommas(r, "address") {
		prefix, ok := parseAddrOrPrefix(text)
		if !ok || !prefix.Addr().IsGlobalUnicast() {
			r.Failf("address", "%.60q is not a unicast IP address", text).Fixf("give a free one in the containers' subnet")
		}
		access.Addrs = append(access.Addrs, prefix.Addr())
	}
	return access
}

// readListOrCommas reads a list of strings, or one string with commas between the items.
func readListOrCommas(r Reader, key string) (items []string) {
	raw, ok := r.Lookup(key)
	if !ok {
		return nil
	}
	if err := json.Unmarshal(raw, &items); err != nil {
		return strings.Split(Read(r, key, ""), ",")
	}
	return items
}
