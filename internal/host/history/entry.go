package history

import (
	"net/netip"
	"time"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/portmap"
)

// version is the format of a line. Fields may be added without changing it.
const version = 1

// Event is what happened. For a CNI call it is the command, such as "ADD".
type Event string

// The events besides calls.
const (
	TakeOver Event = "take-over"
	Reclaim  Event = "reclaim"
	Repair   Event = "repair"
)

// Actor is the kind of process that wrote an entry.
type Actor string

// The actors.
const (
	ByCall    Actor = "call"
	ByCommand Actor = "command"
	ByAgent   Actor = "agent"
)

// State is what an event has made of its attachment. It is empty if that is as it was.
type State string

// The states.
const (
	Attached State = "attached"
	Removed  State = "removed"
)

// Holder is an attachment, with what it holds.
type Holder struct {
	Network     string            `json:"network,omitempty"`
	ContainerID string            `json:"containerID,omitempty"`
	IfName      string            `json:"ifName,omitempty"`
	Job         model.Job         `json:"job,omitzero"`
	Addrs       []netip.Addr      `json:"addresses,omitempty"`
	Ports       []portmap.Mapping `json:"ports,omitempty"`
}

// HolderOf describes a record.
func HolderOf(rec *model.Attachment) Holder {
	return Holder{rec.Network.Name, rec.ContainerID, rec.IfName, rec.Job, rec.Addrs(), rec.Ports.Mappings}
}

// Entry is one line.
type Entry struct {
	Version int       `json:"version"`
	Time    time.Time `json:"time"`
	Event   Event     `json:"event"`
	// Step is set if the call only added to an attachment that an earlier call had made. It
	// is the name of the plugin as which we were called.
	Step string `json:"step,omitempty"`
	By   Actor  `json:"by"`
	Holder
	State State `json:"state,omitempty"`
	// Since is the time of a removed attachment's latest ADD, whose line may be gone.
	Since   time.Time `json:"since,omitzero"`
	Seconds float64   `json:"seconds,omitempty"`
	// Changes counts what a repair mended.
	Changes map[model.DriftKind]int `json:"changes,omitempty"`
	Detail  string                  `json:"detail,omitempty"`
	Code    cnierr.Code             `json:"code,omitempty"`
	Error   string                  `json:"error,omitempty"`
	// Boot tells one boot of the host from another.
	Boot string `json:"boot"`
}

// line encodes the entry. Nothing in it can act on the terminal of someone who reads the file.
func (e Entry) line() []byte { return model.PrintableJSON(config.Marshal(e)) }
