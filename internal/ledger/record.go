// Package ledger stores what was built for each attachment, and tells whether
// its owner still lives. docs/records.md describes the files.
package ledger

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/lease"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/rtnl"
	"nomad-bridge-cni/internal/sandbox"
	"nomad-bridge-cni/pkg/chain"
	"nomad-bridge-cni/pkg/portmap"
)

// Version is the format of records and of network files.
const Version = 1

// ErrDamaged reports a file that exists but cannot be used.
var ErrDamaged = errors.New("damaged record")

// Key names an attachment, and its files.
type Key string

// KeyOf returns the key of an attachment whose ID came through config.SafeID.
func KeyOf(containerID, ifName string) Key { return Key(containerID + "@" + url.QueryEscape(ifName)) }

// Split returns the container ID and interface name.
func (k Key) Split() (containerID, ifName string) {
	containerID, escaped, _ := strings.Cut(string(k), "@")
	ifName, _ = url.QueryUnescape(escaped)
	return containerID, ifName
}

// Record is one attachment: who it is, what was run, and what came of it. It
// holds all that a DEL or a repair needs, whatever the conflist says by then.
type Record struct {
	Version     int           `json:"version"`
	ContainerID string        `json:"containerID"`
	IfName      string        `json:"ifName"`
	Job         config.Job    `json:"job,omitzero"`
	Sandbox     model.Sandbox `json:"sandbox"`
	Network     Network       `json:"network"`
	// Order is the time since boot of the latest ADD. The greater gets a port.
	Order int64 `json:"order"`

	CNIVersion string       `json:"cniVersion"`
	Path       []string     `json:"path"`
	Tag        string       `json:"tag"`
	Steps      []chain.Step `json:"steps"`
	// Before lists the namespace's links before an ADD that has no result yet.
	Before []int `json:"before,omitempty"`

	Interfaces []Interface `json:"interfaces"`
	Advertise  string      `json:"advertise,omitempty"`
	Ports      Ports       `json:"ports,omitzero"`
	// Segments are those of this container alone.
	Subnets []model.Subnet `json:"segments,omitempty"`
	// Result is the merged result, before it is shaped for a runtime.
	Result json.RawMessage `json:"result,omitempty"`
	// Stock means that stock plugins may have written per-container masquerade
	// or forward rules.
	Stock bool `json:"stock,omitempty"`
	// DropIn holds the entries that arrived as separate calls, if any did.
	DropIn []config.Object `json:"dropIn,omitempty"`
	// Refused names other networks whose ADD wanted this interface name.
	Refused  []string `json:"refused,omitempty"`
	Warnings []string `json:"warnings,omitempty"`
}

// Interface is one of the container's interfaces.
type Interface struct {
	model.LinkID
	Addrs []netip.Prefix `json:"addrs,omitempty"`
	// Dormant means that the interface is meant to be down.
	Dormant bool   `json:"dormant,omitempty"`
	IPAM    string `json:"ipam,omitempty"`
	// LeaseDir is set for host-local.
	LeaseDir lease.Dir    `json:"leaseDir,omitempty"`
	Veths    []model.Veth `json:"ports,omitempty"`
	// HostLink names the host's link to this interface, under hostAccess.
	HostLink string `json:"hostLink,omitempty"`
}

// Ports is an attachment's port mappings.
type Ports struct {
	Mappings []portmap.Mapping `json:"mappings,omitempty"`
	Targets  []netip.Prefix    `json:"targets,omitempty"`
	SNAT     portmap.SNAT      `json:"snat,omitempty"`
	// Backend is where the rules are, which an Opaque entry may choose itself.
	Backend model.Backend `json:"backend,omitempty"`
	Opaque  bool          `json:"opaque,omitempty"`
}

// Network is the host state that a network's attachments share.
type Network struct {
	Version int           `json:"version"`
	Name    string        `json:"name"`
	Backend model.Backend `json:"backend"`
	// Revision changes with whatever must be in place before the delegates run.
	Revision string               `json:"revision"`
	Chains   []model.SharedChains `json:"bases,omitempty"`
	Subnets  []model.Subnet       `json:"segments,omitempty"`
	Host     model.Links          `json:"host,omitzero"`
	Pools    []model.Pool         `json:"pools,omitempty"`
	// DropIn means that the network's list arrives one call at a time. Companions
	// are the firewall and portmap entries that were last seen.
	DropIn     bool            `json:"dropIn,omitempty"`
	Companions []config.Object `json:"companions,omitempty"`
}

// Equal reports whether both describe the same state. o may be nil.
func (n Network) Equal(o *Network) bool {
	return o != nil && bytes.Equal(config.Marshal(n), config.Marshal(o))
}

// Decode reads a record. The error wraps ErrDamaged.
func Decode(data []byte) (*Record, error) {
	r := &Record{}
	switch err := json.Unmarshal(data, r); {
	case err != nil:
		return nil, fmt.Errorf("%w: %w", ErrDamaged, err)
	case r.Version != Version:
		return nil, fmt.Errorf("%w: format version %d, and this release reads %d", ErrDamaged, r.Version, Version)
	case r.ContainerID != config.SafeID(r.ContainerID) || r.IfName == "" || r.Network.Name == "":
		return nil, fmt.Errorf("%w: it does not say whose it is", ErrDamaged)
	}
	return r, nil
}

// Key returns the attachment's key.
func (r *Record) Key() Key { return KeyOf(r.ContainerID, r.IfName) }

// Owner returns the names under which stock plugins file the attachment's rules.
func (r *Record) Owner() portmap.Owner {
	return portmap.Owner{Network: r.Network.Name, ContainerID: r.ContainerID}
}

// String names the attachment in messages.
func (r *Record) String() string {
	text := fmt.Sprintf("container %s on network %s", r.ContainerID, r.Network.Name)
	if r.Job.ID != "" {
		text += fmt.Sprintf(" (job %q in namespace %q)", r.Job.ID, r.Job.Namespace)
	}
	return text
}

// Addrs returns the addresses of all interfaces.
func (r *Record) Addrs() []netip.Addr {
	var addrs []netip.Addr
	for _, i := range r.Interfaces {
		for _, prefix := range i.Addrs {
			addrs = append(addrs, prefix.Addr())
		}
	}
	return addrs
}

// Advertised returns the address that the runtime picks, if there is one.
func (r *Record) Advertised() netip.Addr {
	for _, i := range r.Interfaces {
		if i.Name == r.Advertise && len(i.Addrs) > 0 {
			return i.Addrs[0].Addr()
		}
	}
	return netip.Addr{}
}

// Alive is false only on proof: the kernel says that the container's interfaces
// no longer exist. A missing netns path proves nothing, and is not consulted.
func (r *Record) Alive() bool {
	known := slices.DeleteFunc(slices.Clone(r.Interfaces), func(i Interface) bool { return i.Index == 0 })
	if len(known) == 0 {
		link, err := sandbox.Find(r.Sandbox, model.LinkID{Index: rtnl.LoopbackIndex})
		return link != nil || err != nil
	}
	return slices.ContainsFunc(known, func(i Interface) bool {
		link, err := sandbox.Find(r.Sandbox, i.LinkID)
		return link != nil || err != nil
	})
}
