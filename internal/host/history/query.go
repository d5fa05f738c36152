package history

import (
	"net/netip"
	"slices"
	"time"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// Query selects by all of its fields that are set.
type Query struct {
	Addr netip.Addr
	// Port is a host port.
	Port uint16
	// Job is a job's ID, or "namespace/ID".
	Job string
	At  time.Time
}

func (q Query) matches(h Holder) bool {
	isPort := func(m portmap.Mapping) bool { return m.HostPort == q.Port }
	hasAddr := !q.Addr.IsValid() || slices.Contains(h.Addrs, q.Addr)
	hasPort := q.Port == 0 || slices.ContainsFunc(h.Ports, isPort)
	isJob := q.Job == "" || q.Job == h.Job.ID || q.Job == h.Job.Namespace+"/"+h.Job.ID
	return hasAddr && hasPort && isJob
}

// Ending is how a tenure ended: an Event, or one of the constants.
type Ending string

// The endings that have no line of their own. Their time is only the latest possible.
const (
	Reboot Ending = "reboot"
	// Unrecorded is an end that fell in a gap of the log.
	Unrecorded Ending = "unrecorded"
)

// Tenure is the time for which an attachment had its addresses and ports.
type Tenure struct {
	Holder
	// From is zero if it is not known. Until is zero while the tenure lasts.
	From  time.Time `json:"from,omitzero"`
	Until time.Time `json:"until,omitzero"`
	End   Ending    `json:"end,omitempty"`
}

func (t *Tenure) covers(at time.Time) bool {
	return !at.Before(t.From) && (t.End == "" || !at.After(t.Until))
}

// Answer is what the log says about a query.
type Answer struct {
	// Holders and Events are oldest first. With Query.At, the events are the holders'.
	Holders []Tenure `json:"holders"`
	Events  []Entry  `json:"events"`
	// Begins is the time of the oldest line.
	Begins time.Time `json:"begins,omitzero"`
	// CompleteSince is set if the log begins in the archive, where busy jobs have lost lines.
	// It is the time of the first line after that.
	CompleteSince time.Time `json:"completeSince,omitzero"`
	Skipped       int       `json:"skipped"`
}

// Ask answers a query. recorded are the attachments that the ledger has now.
func (d Dir) Ask(q Query, recorded []*model.Attachment) (a Answer, err error) {
	a = Answer{Holders: []Tenure{}, Events: []Entry{}} // JSON shows these as [], and nil as null
	t := newTimeline()
	inArchive := false
	a.Skipped, err = d.Read(func(e Entry, archived bool) {
		if inArchive && !archived {
			a.CompleteSince = e.Time
		}
		inArchive = archived
		if a.Begins.IsZero() {
			a.Begins = e.Time
		}
		t.add(e)
		if q.matches(e.Holder) {
			a.Events = append(a.Events, e)
		}
	})
	t.finish(recorded)
	ids := map[string]bool{}
	for _, tenure := range t.all {
		atThatTime := q.At.IsZero() || tenure.covers(q.At)
		if atThatTime && q.matches(tenure.Holder) {
			a.Holders = append(a.Holders, *tenure)
			ids[tenure.ContainerID] = true
		}
	}
	slices.SortStableFunc(a.Holders, func(a, b Tenure) int { return a.From.Compare(b.From) })
	if !q.At.IsZero() {
		a.Events = slices.DeleteFunc(a.Events, func(e Entry) bool { return !ids[e.ContainerID] })
	}
	return a, err
}
