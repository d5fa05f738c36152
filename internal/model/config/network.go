// Package config turns a plugin's input into validated values. It looks at
// nothing but that input.
package config

import (
	"encoding/json"
	"log/slog"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/pkg/chain"
)

// PluginName is this plugin's "type" in a conflist.
const PluginName = "nomad-bridge-cni"

// Limits on input, far above real use.
const (
	MaxInput     = 4 << 20
	MaxDelegates = 64
	MaxPrefixes  = 256
	MaxDepth     = 100
	maxName      = 200
)

// PortConflict says what an ADD does about a host port that is in use.
type PortConflict string

// The values of the portConflict key.
const (
	// SpareHost is the default. The newest container wins, but none takes a port of the host's.
	SpareHost PortConflict = ""
	Newest    PortConflict = "newest"
	Refuse    PortConflict = "refuse"
)

// Options are the settings that concern a call rather than a network.
type Options struct {
	LockTimeout, Timeout time.Duration
	LogFile              string
	LogLevel             slog.Level
}

// CleanupTime bounds each stage of undoing a call's work after its Timeout.
func (o Options) CleanupTime() time.Duration {
	return min(max(o.Timeout, 2*time.Second), 10*time.Second)
}

// DefaultOptions apply where there is no readable configuration.
var DefaultOptions = Options{LockTimeout: 30 * time.Second, Timeout: time.Minute, LogLevel: slog.LevelWarn}

// Network is our entry of a conflist, as a runtime passes it.
type Network struct {
	Options
	Name, CNIVersion string
	Delegates        []Delegate
	Advertise        string
	// Backend is empty if the host decides.
	Backend      model.Backend
	PortConflict PortConflict
	// Ingress is empty if the conflist does not say. Private decides then.
	Ingress    model.Ingress
	Private    PrivateSubnets
	AllowFrom  []netip.Prefix
	MTUFrom    string
	HostAccess *HostAccess
	Masquerade Masquerade
	// DNS has the fields of the result that the configuration decides.
	DNS types.DNS
	// Builtin asks that bridge, host-local and portmap entries be served in this process.
	Builtin bool

	Capabilities map[string]bool
	// Runtime, Args and PrevResult are what the runtime added for this call.
	Runtime    Object
	Args       json.RawMessage
	PrevResult json.RawMessage
	// Valid is GC's list of attachments to keep. Nil means that none was sent.
	Valid []types.GCAttachment
	// AdminChain is the operator's chain if the list has no firewall entry.
	AdminChain string
	// NetworkNote and AttachmentNote are stored unread with each. They are for a
	// caller that puts the configuration together itself.
	NetworkNote, AttachmentNote json.RawMessage
	// Warnings describe input that was ignored.
	Warnings []string

	// The fields below are for an Extension to set.

	// Spans are ranges that the network shares with other hosts. The bridge entry may then leave its
	// addresses open: see OnSubnets.
	Spans []netip.Prefix
	// DefaultBridge and DefaultMTU take the place of the usual defaults, unless they are zero.
	DefaultBridge string
	DefaultMTU    int
	// Kernel is what the extensions need of it.
	Kernel   KernelNeeds
	settings []Settings
}

// KernelNeeds says which parts of the kernel a network needs beyond those of its delegates.
type KernelNeeds struct {
	NFTables bool
	// BridgeFilter is br_netfilter, if the network has a bridge.
	BridgeFilter bool
	// LinkKinds are kinds of link whose modules have the same name.
	LinkKinds []string
}

// HostAccess asks for a host-side link to macvlan and ipvlan containers.
type HostAccess struct {
	// Addrs are the link's addresses. If there are none, IPAM provides them.
	Addrs []netip.Addr
}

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
func (schema Schema) FromObject(o Object) (n *Network, err error) {
	r := Reader{o, "", &err}
	n = &Network{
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
		Valid:        Read(r, "cni.dev/valid-attachments", Read[[]types.GCAttachment](r, "cni.dev/attachments", nil)),
	}
	n.Args, _ = o.Lookup("args")
	if prev, ok := o.Lookup("prevResult"); ok {
		n.PrevResult = prev
	}
	if err == nil && !slices.Contains(chain.Versions(), n.CNIVersion) {
		return nil, cnierr.Version.Wrap(Faultf("cniVersion", "%q is not supported", n.CNIVersion).
			Fixf("use one of %s", strings.Join(chain.Versions(), ", ")))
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
	unusable := err != nil
	// A mistyped key explains other faults, so it is the one to report.
	var typo error
	if n.Warnings = append(n.Warnings, schema.checkKeys(Reader{o, "", &typo})...); typo != nil {
		err = typo
	}
	if unusable {
		return nil, err
	}
	n.warnOfIdleKeys(r)
	return n, err
}

func readBackend(r Reader, key string) model.Backend {
	return Choose(r, key, "", model.IPTables, model.NFTables)
}

// OptionsOf returns what can be read of the options in a faulty configuration.
func OptionsOf(data []byte) Options {
	o, err := ParseObject(data)
	return readOptions(Reader{o, "", &err})
}

func readOptions(r Reader) Options {
	o := DefaultOptions
	o.LockTimeout = readDuration(r, "lockTimeout", o.LockTimeout)
	o.Timeout = readDuration(r, "timeout", o.Timeout)
	if o.LogFile = Read(r, "logFile", ""); o.LogFile != "" && !filepath.IsAbs(o.LogFile) {
		r.Failf("logFile", "%q is relative", o.LogFile).Fixf("give an absolute path")
		o.LogFile = ""
	}
	// Every choice is a level that slog knows.
	_ = o.LogLevel.UnmarshalText([]byte(Choose(r, "logLevel", "warn", "debug", "info", "warn", "error")))
	return o
}

func readDuration(r Reader, key string, fallback time.Duration) time.Duration {
	raw, ok := r.Lookup(key)
	if !ok {
		return fallback
	}
	d, err := time.ParseDuration(strings.Trim(string(raw), `"`))
	if err != nil || d <= 0 {
		r.Failf(key, "%.60s is not a positive duration", raw).Fixf(`write it like "30s" or "500ms"`)
		return fallback
	}
	return d
}

func readAllowFrom(r Reader) []netip.Prefix {
	list := Read[[]string](r, "allowFrom", nil)
	if list != nil && (len(list) == 0 || len(list) > MaxPrefixes) {
		r.Failf("allowFrom", "give 1 to %d CIDRs, or leave the key out to allow anyone", MaxPrefixes)
		return nil
	}
	return parsePrefixes(r, "allowFrom", list)
}

func parsePrefixes(r Reader, key string, list []string) (prefixes []netip.Prefix) {
	for _, text := range list {
		prefix, ok := parseAddrOrPrefix(text)
		if !ok {
			r.Failf(key, "%.60q is not a CIDR", text).Fixf(`write it like "192.0.2.0/24"`)
		}
		prefixes = append(prefixes, prefix.Masked())
	}
	return prefixes
}

func readHostAccess(r Reader) *HostAccess {
	o := Read[Object](r, "hostAccess", nil)
	if o == nil {
		return nil
	}
	r = r.Child("hostAccess", o)
	for key := range o {
		if !strings.EqualFold(key, "address") {
			r.Failf(key, "unknown key").Fixf(`did you mean "address"?`)
		}
	}
	var texts []string
	if raw, ok := o.Lookup("address"); ok && json.Unmarshal(raw, &texts) != nil {
		texts = strings.Split(Read(r, "address", ""), ",")
	}
	access := &HostAccess{}
	for _, text := range texts {
		prefix, ok := parseAddrOrPrefix(text)
		if !ok || !prefix.Addr().IsGlobalUnicast() {
			r.Failf("address", "%.60q is not a unicast IP address", text).Fixf("give a free one in the containers' subnet")
		}
		access.Addrs = append(access.Addrs, prefix.Addr())
	}
	return access
}

func parseAddrOrPrefix(text string) (netip.Prefix, bool) {
	text = strings.TrimSpace(text)
	if addr, err := netip.ParseAddr(text); err == nil {
		return model.HostPrefix(addr.Unmap()), addr.Zone() == ""
	}
	prefix, err := netip.ParsePrefix(text)
	return prefix, err == nil && !prefix.Addr().Is4In6()
}

// isName reports whether s follows the CNI specification's rule for names and
// IDs. Such text needs no quoting in a path, a rule or a command.
func isName(s string, limit int) bool {
	for i, c := range []byte(s) {
		alphanumeric := 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9'
		if !alphanumeric && (i == 0 || !strings.ContainsRune("_.-", rune(c))) {
			return false
		}
	}
	return s != "" && len(s) <= limit
}

// IsLinkName reports whether a link's name can be written into a rule as it is.
func IsLinkName(s string) bool {
	const longest = 15
	return isName(s, longest)
}

// ReadLinkName reads a key whose value is the name of an interface.
func ReadLinkName(r Reader, key, fallback string) string {
	name := Read(r, key, "")
	if name == "" {
		return fallback
	}
	if !IsLinkName(name) {
		r.Failf(key, "%.60q is not an interface name", name).Fixf("use up to 15 letters, digits, dots, dashes and underscores")
	}
	return name
}
