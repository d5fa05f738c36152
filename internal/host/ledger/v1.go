package ledger

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/chain"
)

// version is the format of records, networks and host links. A field may be added
// if its absence has a meaning. Any other change takes a new version, and new
// structs beside these.
const version = 1

// ErrDamaged reports a file that exists but cannot be used.
var ErrDamaged = errors.New("damaged record")

type recordV1 struct {
	Version     int               `json:"version"`
	ContainerID string            `json:"containerID"`
	IfName      string            `json:"ifName"`
	Job         model.Job         `json:"job,omitzero"`
	Sandbox     model.Sandbox     `json:"sandbox"`
	Network     networkV1         `json:"network"`
	Phase       model.Phase       `json:"phase,omitempty"`
	Order       time.Duration     `json:"order"`
	CNIVersion  string            `json:"cniVersion"`
	Path        []string          `json:"path"`
	Tag         string            `json:"tag"`
	Steps       []chain.Step      `json:"steps"`
	Before      []int             `json:"before,omitempty"`
	Interfaces  []model.Interface `json:"interfaces"`
	Advertise   string            `json:"advertise,omitempty"`
	Ports       model.Ports       `json:"ports,omitzero"`
	Segments    []model.Subnet    `json:"segments,omitempty"`
	Result      json.RawMessage   `json:"result,omitempty"`
	Stock       bool              `json:"stock,omitempty"`
	RulesLost   bool              `json:"rulesLost,omitempty"`
	RetryAt     time.Duration     `json:"retryAt,omitempty"`
	Note        json.RawMessage   `json:"dropIn,omitempty"`
	Refused     []string          `json:"refused,omitempty"`
	Warnings    []string          `json:"warnings,omitempty"`
}

type networkV1 struct {
	Version  int           `json:"version"`
	Name     string        `json:"name"`
	Backend  model.Backend `json:"backend"`
	Revision string        `json:"revision"`
	// Access is absent from older files, where only the segments tell.
	Access      *model.Access        `json:"access,omitempty"`
	RefusePorts bool                 `json:"refusePorts,omitempty"`
	Bases       []model.SharedChains `json:"bases,omitempty"`
	Segments    []model.Subnet       `json:"segments,omitempty"`
	Host        model.Links          `json:"host,omitzero"`
	Pools       []model.Pool         `json:"pools,omitempty"`
	Guarded     []model.LinkPattern  `json:"guarded,omitzero"`
	HasNote     bool                 `json:"dropIn,omitempty"`
	Firewalld   model.Firewalld      `json:"firewalld,omitzero"`
	Spans       []netip.Prefix       `json:"cluster,omitzero"`
	Note        json.RawMessage      `json:"companions,omitempty"`
}

type hostLeaseV1 struct {
	Version int `json:"version"`
	model.HostLease
}

func encodeRecord(a *model.Attachment) []byte {
	return config.Marshal(recordV1{
		Version: version, ContainerID: a.ContainerID, IfName: a.IfName, Job: a.Job, Sandbox: a.Sandbox,
		Network: networkToV1(a.Network), Phase: a.Phase, Order: a.Order,
		CNIVersion: a.CNIVersion, Path: a.Path, Tag: a.Tag, Steps: a.Steps, Before: a.LinksBefore,
		Interfaces: a.Interfaces, Advertise: a.Advertise, Ports: a.Ports, Segments: withAccess(a.Subnets, a.Network.Access),
		Result: a.Result, Stock: a.StockRules, RulesLost: a.RulesLost, RetryAt: a.RetryAt,
		Note: a.Note, Refused: a.Refused, Warnings: a.Warnings,
	})
}

// decodeRecord reads a record of a folder. The error wraps ErrDamaged.
func decodeRecord(folder Folder, data []byte) (*model.Attachment, error) {
	var r recordV1
	switch err := json.Unmarshal(data, &r); {
	case err != nil:
		return nil, fmt.Errorf("%w: %w", ErrDamaged, err)
	case r.Version != version:
		return nil, fmt.Errorf("%w: format version %d, and this release reads %d", ErrDamaged, r.Version, version)
	case r.ContainerID != config.SafeID(r.ContainerID) || r.IfName == "" || r.Network.Name == "":
		return nil, fmt.Errorf("%w: it does not say whose it is", ErrDamaged)
	}
	// The folder counts for more than the field, since a DEL links the file there.
	phase := model.Removing
	if folder == Ready {
		phase = model.Attached
	} else if r.Phase == model.Adding || (r.Phase == "" && r.Result == nil) {
		phase = model.Adding
	}
	return &model.Attachment{
		ContainerID: r.ContainerID, IfName: r.IfName, Job: r.Job, Sandbox: r.Sandbox,
		Network: r.Network.model(r.Segments), Phase: phase, Order: r.Order,
		CNIVersion: r.CNIVersion, Path: r.Path, Tag: r.Tag, Steps: r.Steps, LinksBefore: r.Before,
		Interfaces: r.Interfaces, Advertise: r.Advertise, Ports: r.Ports, Subnets: withAccess(r.Segments, model.Access{}),
		Result: r.Result, StockRules: r.Stock, RulesLost: r.RulesLost, RetryAt: r.RetryAt,
		Note: r.Note, Refused: r.Refused, Warnings: r.Warnings,
	}, nil
}

func networkToV1(n model.Network) networkV1 {
	return networkV1{
		Version: version, Name: n.Name, Backend: n.Backend, Revision: n.Revision(), Access: &n.Access, RefusePorts: n.RefusePorts,
		Bases: n.Chains, Segments: withAccess(n.Subnets, n.Access), Host: n.Links, Pools: n.Pools, Guarded: n.Guarded,
		HasNote: n.Note != nil, Note: n.Note,
		Firewalld: n.Firewalld, Spans: n.Spans,
	}
}

// model converts the network. own are the segments of the record that holds it.
func (v networkV1) model(own []model.Subnet) model.Network {
	n := model.Network{
		Name: v.Name, Backend: v.Backend, RefusePorts: v.RefusePorts,
		Chains: v.Bases, Subnets: withAccess(v.Segments, model.Access{}), Links: v.Host, Pools: v.Pools, Guarded: v.Guarded, Note: v.Note,
		Firewalld: v.Firewalld, Spans: v.Spans,
	}
	if v.HasNote && n.Note == nil {
		n.Note = json.RawMessage("[]")
	}
	if v.Access != nil {
		n.Access = *v.Access
		return n
	}
	for _, segment := range slices.Concat(v.Segments, own) {
		if n.Access.AllowFrom = segment.AllowFrom; segment.Routed {
			n.Access.Ingress = segment.Ingress
		}
	}
	for i, segment := range v.Segments {
		segment.OpenByDefault = segment.Routed && segment.Ingress == model.IngressOpen
		n.Subnets[i] = segment.WithAccess(model.Access{})
	}
	return n
}

func withAccess(subnets []model.Subnet, access model.Access) (out []model.Subnet) {
	for _, subnet := range subnets {
		out = append(out, subnet.WithAccess(access))
	}
	return out
}
