package config

import (
	"encoding/json"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"nomad-bridge-cni/internal/model"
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
	// Newest lets the newest container win, even against the host.
	Newest PortConflict = "newest"
	// Refuse makes the ADD fail.
	Refuse PortConflict = "refuse"
)

// Network is our entry of a conflist, as a runtime passes it.
type Network struct {
	Options
	Name       string
	CNIVersion string
	// Dir is the directory in which the conflist was found. It is empty for a runtime's copy.
	Dir       string
	Delegates []Delegate
	// Advertise names the interface whose address the runtime is to pick. It may be empty.
	Advertise string
	// Backend is empty if the host decides.
	Backend      model.Backend
	PortConflict PortConflict
	// Ingress is empty if the conflist does not say. Private decides then.
	Ingress   model.Ingress
	Private   PrivateSubnets
	AllowFrom []netip.Prefix
	// MTUFrom names the host's link whose MTU the containers get. If it is empty, the uplink does.
	MTUFrom string
	// HostAccess is nil without that key.
	HostAccess *HostAccess
	Masquerade Masquerade
	// DNS has the fields of the result that the configuration decides.
	DNS types.DNS
	// Builtin asks that bridge, ptp, host-local and portmap entries be served in this process.
	Builtin bool
	// Shorthand is nil if the entry lists its delegates itself.
	Shorthand *Shorthand

	// Capabilities are those that our own entry declares.
	Capabilities map[string]bool
	// Runtime, Args and PrevResult are what the runtime added for this call.
	Runtime    Object
	Args       json.RawMessage
	PrevResult json.RawMessage
	// Valid is GC's list of attachments to keep. Nil means that none was sent.
	Valid []types.GCAttachment
	// AdminChain is the operator's chain if the list has no firewall entry.
	AdminChain string
	// NetworkNote and AttachmentNote become the Note of the stored network and of the record. They
	// are for a caller that puts the configuration together itself.
	NetworkNote, AttachmentNote json.RawMessage
	// Warnings describe input that was ignored.
	Warnings []string

	// The fields below are for an Extension to set.

	// Spans are ranges that the network shares with other hosts. The bridge or ptp entry may then leave its
	// addresses open: see OnSubnets.
	Spans []netip.Prefix
	// DefaultBridge and DefaultMTU take the place of the usual defaults, unless they are zero.
	DefaultBridge string
	DefaultMTU    int
	// Nameserver and Virtual become those of the stored network.
	Nameserver *model.Nameserver
	Virtual    []netip.Prefix
	// Kernel is what the extensions need of the kernel.
	Kernel   KernelNeeds
	settings []Settings
}

// KernelNeeds says which parts of the kernel a network needs beyond those of its delegates.
type KernelNeeds struct {
	NFTables bool
	// BridgeFilter is br_netfilter, if the network has a bridge.
	BridgeFilter bool
	// Guards is tc's filters, and xfrm's blocks if the network has ptp.
	Guards bool
	// LinkKinds are kinds of link whose modules have the same name.
	LinkKinds []string
}

// HostAccess asks for a host-side link to macvlan and ipvlan containers.
type HostAccess struct {
	// Addrs are the link's addresses. If there are none, IPAM provides them.
	Addrs []netip.Addr
}

// Find returns the first delegate of a type, or nil.
func (n *Network) Find(pluginType string) *Delegate {
	for i := range n.Delegates {
		if n.Delegates[i].Type == pluginType {
			return &n.Delegates[i]
		}
	}
	return nil
}

// VethEntry returns the first bridge or ptp entry, or nil.
func (n *Network) VethEntry() *Delegate {
	for i := range n.Delegates {
		if n.Delegates[i].MakesVeth() {
			return &n.Delegates[i]
		}
	}
	return nil
}

// HasGateway reports whether the host is the router of any of the container's links.
func (n *Network) HasGateway() bool {
	return slices.ContainsFunc(n.Delegates, func(d Delegate) bool { return d.Link != nil && d.Link.Gateway })
}

// AllStock reports whether every delegate is a stock plugin, so that we know what each one does.
func (n *Network) AllStock() bool {
	return !slices.ContainsFunc(n.Delegates, func(d Delegate) bool { return !d.Stock() })
}
