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

// formatVersion is the format of records, networks and host links. A field may be added
// if its absence has a meaning. Any other change takes a new version, and new
// structs beside these. The JSON tags are as they were released, whatever the fields are called now.
const formatVersion = 1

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
	LinksBefore []int             `json:"before,omitempty"`
	Interfaces  []model.Interface `json:"interfaces"`
	Advertise   string            `json:"advertise,omitempty"`
	Ports       model.Ports       `json:"ports,omitzero"`
	Subnets     []model.Subnet    `json:"segments,omitempty"`
	Result      json.RawMessage   `json:"result,omitempty"`
	StockRules  bool              `json:"stock,omitempty"`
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
	// Access is absent from older files, where only the Subnets tell.
	Access      *model.Access        `json:"access,omitempty"`
	RefusePorts bool                 `json:"refusePorts,omitempty"`
	Chains      []model.SharedChains `json:"bases,omitempty"`
	// Subnets have the Access applied here, unlike those of a model.Network.
	Subnets []model.Subnet      `json:"segments,omitempty"`
	Links   model.Links         `json:"host,omitzero"`
	Pools   []model.Pool        `json:"pools,omitempty"`
	Guarded []model.LinkPattern `json:"guarded,omitzero"`
	// HasNote is set even in older files that leave out a Note which is an empty list.
	HasNote    bool              `json:"dropIn,omitempty"`
	Firewalld  model.Firewalld   `json:"firewalld,omitzero"`
	Spans      []netip.Prefix    `json:"cluster,omitzero"`
	Nameserver *model.Nameserver `json:"nameserver,omitzero"`
	Virtual    []netip.Prefix    `json:"virtual,omitzero"`
	Note       json.RawMessage   `json:"companions,omitempty"`
}

type hostLeaseV1 struct {
	Version int `json:"version"`
	model.HostLease
}

func encodeRecord(a *model.Attachment) []byte {
	return config.Marshal(recordV1{
		Version:     formatVersion,
		ContainerID: a.ContainerID,
		IfName:      a.IfName,
		Job:         a.Job,
		Sandbox:     a.Sandbox,
		Network:     networkToV1(a.Network),
		Phase:       a.Phase,
		Order:       a.Order,
		CNIVersion:  a.CNIVersion,
		Path:        a.Path,
		Tag:         a.Tag,
		Steps:       a.Steps,
		LinksBefore: a.LinksBefore,
		Interfaces:  a.Interfaces,
		Advertise:   a.Advertise,
		Ports:       a.Ports,
		Subnets:     withAccess(a.Subnets, a.Network.Access),
		Result:      a.Result,
		StockRules:  a.StockRules,
		RulesLost:   a.RulesLost,
		RetryAt:     a.RetryAt,
		Note:        a.Note,
		Refused:     a.Refused,
		Warnings:    a.Warnings,
	})
}

// decodeRecord reads a record of a folder. Any error wraps ErrDamaged.
func decodeRecord(folder Folder, data []byte) (*model.Attachment, error) {
	var r recordV1
	if err := json.Unmarshal(data, &r); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrDamaged, err)
	}
	if r.Version != formatVersion {
		return nil, fmt.Errorf("%w: format version %d, and this release reads %d", ErrDamaged, r.Version, formatVersion)
	}
	validID := r.ContainerID == config.SafeID(r.ContainerID)
	if !validID || r.IfName == "" || r.Network.Name == "" {
		return nil, fmt.Errorf("%w: it does not say whose it is", ErrDamaged)
	}
	return &model.Attachment{
		ContainerID: r.ContainerID,
		IfName:      r.IfName,
		Job:         r.Job,
		Sandbox:     r.Sandbox,
		Network:     r.Network.toModel(r.Subnets),
		Phase:       r.phaseIn(folder),
		Order:       r.Order,
		CNIVersion:  r.CNIVersion,
		Path:        r.Path,
		Tag:         r.Tag,
		Steps:       r.Steps,
		LinksBefore: r.LinksBefore,
		Interfaces:  r.Interfaces,
		Advertise:   r.Advertise,
		Ports:       r.Ports,
		Subnets:     withoutAccess(r.Subnets),
		Result:      r.Result,
		StockRules:  r.StockRules,
		RulesLost:   r.RulesLost,
		RetryAt:     r.RetryAt,
		Note:        r.Note,
		Refused:     r.Refused,
		Warnings:    r.Warnings,
	}, nil
}

// phaseIn returns the phase of a record that was found in a folder. The folder counts for more than
// the field, since a DEL links the file into Pending as it is.
func (r *recordV1) phaseIn(folder Folder) model.Phase {
	switch {
	case folder == Ready:
		return model.Attached
	case r.Phase == model.Adding:
		return model.Adding
	case r.Phase == "" && r.Result == nil: // older files have no phase
		return model.Adding
	}
	return model.Removing
}

func networkToV1(n model.Network) networkV1 {
	return networkV1{
		Version:     formatVersion,
		Name:        n.Name,
		Backend:     n.Backend,
		Revision:    n.Revision(),
		Access:      &n.Access,
		RefusePorts: n.RefusePorts,
		Chains:      n.Chains,
		Subnets:     withAccess(n.Subnets, n.Access),
		Links:       n.Links,
		Pools:       n.Pools,
		Guarded:     n.Guarded,
		HasNote:     n.Note != nil,
		Firewalld:   n.Firewalld,
		Spans:       n.Spans,
		Nameserver:  n.Nameserver,
		Virtual:     n.Virtual,
		Note:        n.Note,
	}
}

// toModel converts the network. If it is a record's copy, recordSubnets are that record's own.
func (v networkV1) toModel(recordSubnets []model.Subnet) model.Network {
	n := model.Network{
		Name:        v.Name,
		Backend:     v.Backend,
		RefusePorts: v.RefusePorts,
		Chains:      v.Chains,
		Links:       v.Links,
		Pools:       v.Pools,
		Guarded:     v.Guarded,
		Firewalld:   v.Firewalld,
		Spans:       v.Spans,
		Nameserver:  v.Nameserver,
		Virtual:     v.Virtual,
		Note:        v.Note,
	}
	if v.HasNote && n.Note == nil {
		n.Note = json.RawMessage("[]")
	}
	if v.Access != nil {
		n.Access = *v.Access
		n.Subnets = withoutAccess(v.Subnets)
	} else {
		n.Access = accessOfOlder(slices.Concat(v.Subnets, recordSubnets))
		n.Subnets = subnetsOfOlder(v.Subnets)
	}
	return n
}

// accessOfOlder returns the access that the subnets of a file without Access have applied.
func accessOfOlder(subnets []model.Subnet) (access model.Access) {
	for _, subnet := range subnets {
		access.AllowFrom = subnet.AllowFrom
		if subnet.Routed {
			access.Ingress = subnet.Ingress
		}
	}
	return access
}

// subnetsOfOlder converts the subnets of a file without Access. It does not say whether an open
// ingress was configured or the default, so it counts as the default too.
func subnetsOfOlder(stored []model.Subnet) (subnets []model.Subnet) {
	for _, subnet := range stored {
		subnet.OpenByDefault = subnet.Routed && subnet.Ingress == model.IngressOpen
		subnets = append(subnets, subnet.WithAccess(model.Access{}))
	}
	return subnets
}

func withAccess(subnets []model.Subnet, access model.Access) (out []model.Subnet) {
	for _, subnet := range subnets {
		out = append(out, subnet.WithAccess(access))
	}
	return out
}

func withoutAccess(subnets []model.Subnet) []model.Subnet { return withAccess(subnets, model.Access{}) }
