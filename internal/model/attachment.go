package model

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"time"

	"nomad-bridge-cni/pkg/chain"
	"nomad-bridge-cni/pkg/portmap"
)

// Key names an attachment, and its files.
type Key string

// KeyOf returns the key of an attachment whose ID is safe in a file name.
func KeyOf(containerID, ifName string) Key { return Key(containerID + "@" + url.QueryEscape(ifName)) }

// Split returns the container ID and interface name.
func (k Key) Split() (containerID, ifName string) {
	containerID, escaped, _ := strings.Cut(string(k), "@")
	ifName, _ = url.QueryUnescape(escaped)
	return containerID, ifName
}

// Phase is where an attachment stands in its life.
type Phase string

const (
	// Adding has an ADD under way. It needs its network's chains and links.
	Adding Phase = "adding"
	// Attached needs its rules and ports as well.
	Attached Phase = "attached"
	// Dead is Attached, but its container is proved gone. It needs nothing, and
	// keeps its addresses. This phase is judged anew each time, and never stored.
	Dead Phase = "dead"
	// Removing needs nothing, and whatever rules name it must go.
	Removing Phase = "removing"
)

// Attachment is one container on one network: who it is, what was run, and what
// came of it. It holds all that a DEL or a repair needs, whatever the conflist
// says by then.
type Attachment struct {
	ContainerID string
	IfName      string
	Job         Job
	Sandbox     Sandbox
	// Network is the network as this attachment's own ADD saw it.
	Network Network
	Phase   Phase
	// Order is the time from boot to the runtime's latest ADD. If two attachments map one port, that
	// with the greater Order gets it. It is 0 for an attachment that was taken over while it ran.
	Order time.Duration

	CNIVersion string
	// Path lists the directories in which the delegates are looked for.
	Path []string
	// Steps are the delegates' calls, which DEL repeats.
	Steps []chain.Step
	// Tag is in the environment of the delegates' processes, so that they can be found and ended.
	// It is empty if none can be running.
	Tag string
	// LinksBefore has the indexes of the links that the namespace had before the ADD. It is set only
	// while that ADD has no result.
	LinksBefore []int

	Interfaces []Interface
	// Advertise names the interface whose address the runtime is to pick.
	Advertise string
	Ports     Ports
	// Subnets are those that hold this container alone. The shared ones are in Network.
	Subnets []Subnet
	// Result is the delegates' merged result, before it is shaped for a runtime.
	Result json.RawMessage

	// StockRules means that stock plugins may have written masquerade or forward
	// rules for this container.
	StockRules bool
	// RulesLost means that rules which only its delegates can write are missing.
	RulesLost bool
	// RetryAt is set after a removal, or a restore of those rules, has failed. Other calls do not try
	// again before this time from boot.
	RetryAt time.Duration
	// Refused names other networks whose ADD wanted this interface name. Their DEL must leave the
	// attachment alone.
	Refused  []string
	Warnings []string
	// Note belongs to a caller that has put the configuration together itself. The core only stores it.
	Note json.RawMessage
}

// NewTag returns a value for an Attachment's Tag.
func NewTag() string {
	return fmt.Sprintf("%016x%016x", rand.Uint64(), rand.Uint64()) //nolint:gosec // it must be unique, not secret
}

// Interface is one of the container's interfaces.
type Interface struct {
	LinkID
	Addrs []netip.Prefix `json:"addrs,omitempty"`
	// Dormant means that the interface is meant to be down.
	Dormant bool `json:"dormant,omitempty"`
	// IgnoreRouters means that the interface is to ignore router advertisements, since only another
	// container could send it one. It matters only while the interface is made.
	IgnoreRouters bool `json:"-"`
	// Builtin is set during an ADD whose builtin driver makes the interface.
	Builtin *BuiltinVeth `json:"-"`
	// IPAM is the type of the plugin that gave the addresses, if one did.
	IPAM string `json:"ipam,omitempty"`
	// LeaseDir is where host-local keeps their leases. It is empty for other plugins.
	LeaseDir string `json:"leaseDir,omitempty"`
	// Veths are the host's end of the interface, and for a VLAN both ends of its gateway's pair.
	Veths []Veth `json:"ports,omitempty"`
	// HostLink names the host's link to this interface, under hostAccess.
	HostLink string `json:"hostLink,omitempty"`
}

// Key returns the attachment's key.
func (a *Attachment) Key() Key { return KeyOf(a.ContainerID, a.IfName) }

// Owner returns the names under which stock plugins file the attachment's rules.
func (a *Attachment) Owner() portmap.Owner {
	return portmap.Owner{Network: a.Network.Name, ContainerID: a.ContainerID}
}

// String names the attachment in messages.
func (a *Attachment) String() string {
	text := fmt.Sprintf("container %s on network %s", a.ContainerID, a.Network.Name)
	if a.Job.ID != "" {
		text += fmt.Sprintf(" (job %q in namespace %q)", a.Job.ID, a.Job.Namespace)
	}
	return text
}

// Interface returns the interface of that name, or nil.
func (a *Attachment) Interface(name string) *Interface {
	for i := range a.Interfaces {
		if a.Interfaces[i].Name == name {
			return &a.Interfaces[i]
		}
	}
	return nil
}

// Published reports whether an ADD of ours has published the attachment. That is not so for an
// intent, nor for an attachment that was taken over while it ran.
func (a *Attachment) Published() bool { return a.Order != 0 }

// Addrs returns the addresses of all interfaces.
func (a *Attachment) Addrs() (addrs []netip.Addr) {
	for _, i := range a.Interfaces {
		for _, prefix := range i.Addrs {
			addrs = append(addrs, prefix.Addr())
		}
	}
	return addrs
}

// Has reports whether addr is on one of the interfaces.
func (a *Attachment) Has(addr netip.Addr) bool {
	return slices.ContainsFunc(a.Interfaces, func(i Interface) bool { return HasAddr(i.Addrs, addr) })
}

// Advertised returns the address that the runtime picks, if there is one.
func (a *Attachment) Advertised() netip.Addr {
	if i := a.Interface(a.Advertise); i != nil && len(i.Addrs) > 0 {
		return i.Addrs[0].Addr()
	}
	return netip.Addr{}
}

// PortSets returns the attachment's port set, unless it maps no ports.
func (a *Attachment) PortSets() []PortSet {
	if len(a.Ports.Mappings) == 0 {
		return nil
	}
	return []PortSet{{
		Owner:    a.Owner(),
		Backend:  a.Ports.Backend,
		Mappings: a.Ports.Mappings,
		Targets:  a.Ports.Targets,
		SNAT:     a.Ports.SNAT,
		Opaque:   a.Ports.Opaque,
	}}
}

// Warnf keeps a warning for `doctor`, since runtimes discard the standard error
// of a call that succeeds.
func (a *Attachment) Warnf(format string, args ...any) {
	const most = 16
	if len(a.Warnings) < most {
		a.Warnings = Union(a.Warnings, fmt.Sprintf(format, args...))
	}
}

// In returns a copy of the attachment in another phase.
func (a *Attachment) In(phase Phase) *Attachment {
	moved := *a
	moved.Phase = phase
	return &moved
}

// IsRouted reports whether the interface is a veth whose other end is on the host, and on no bridge.
func (i Interface) IsRouted() bool { return len(i.Veths) > 0 && i.Veths[0].Bridge == "" }
