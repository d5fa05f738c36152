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
	return (!q.Addr.IsValid() || slices.Contains(h.Addrs, q.Addr)) &&
		(q.Port == 0 || slices.ContainsFunc(h.Ports, func(m portmap.Mapping) bool { return m.HostPort == q.Port })) &&
		(q.Job == "" || q.Job == h.Job.ID || q.Job == h.Job.Namespace+"/"+h.Job.ID)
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
	a.Holders, a.Events = []Tenure{}, []Entry{}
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
		if t.add(e); q.matches(e.Holder) {
			a.Events = append(a.Events, e)
		}
	})
	t.finish(recorded)
	ids := map[string]bool{}
	for _, tenure := range t.all {
		if q.matches(tenure.Holder) && (q.At.IsZero() || tenure.covers(q.At)) {
			a.Holders, ids[tenure.ContainerID] = append(a.Holders, *tenure), true
		}
	}
	slices.SortStableFunc(a.Holders, func(a, b Tenure) int { return a.From.Compare(b.From) })
	if !q.At.IsZero() {
		a.Events = slices.DeleteFunc(a.Events, func(e Entry) bool { return !ids[e.ContainerID] })
	}
	return a, err
}

// timeline turns entries into tenures.
type timeline struct {
	all  []*Tenure
	open map[model.Key]*Tenure
	// latest is the last tenure of each address, and past has those that have ended.
	latest map[networkAddr]*Tenure
	past   map[model.Key]bool
	boot   string
}

type networkAddr struct {
	network string
	addr    netip.Addr
}

func newTimeline() *timeline {
	return &timeline{open: map[model.Key]*Tenure{}, latest: map[networkAddr]*Tenure{}, past: map[model.Key]bool{}}
}

func (h Holder) key() model.Key { return model.KeyOf(h.ContainerID, h.IfName) }

func (t *timeline) add(e Entry) {
	t.booted(e.Boot, e.Time)
	switch open := t.open[e.key()]; {
	case e.State == Attached:
		t.begin(e.Holder, e.Time)
	case e.State != Removed:
	case open != nil:
		t.end(open, e.Time, Ending(e.Event))
	case !t.past[e.key()] && len(e.Addrs) > 0 && (!e.Since.IsZero() || e.Event == "DEL"): // its ADD is not in the log
		t.all, t.past[e.key()] = append(t.all, &Tenure{e.Holder, e.Since, e.Time, Ending(e.Event)}), true
	}
}

// booted ends every tenure if the host has rebooted by then.
func (t *timeline) booted(boot string, by time.Time) {
	if boot == t.boot {
		return
	}
	if t.boot = boot; boot == thisBoot() && bootTime().Before(by) {
		by = bootTime()
	}
	for _, open := range t.open {
		t.end(open, by, Reboot)
	}
}

func (t *timeline) begin(h Holder, at time.Time) {
	if open := t.open[h.key()]; open != nil {
		// The drop-in's ports come a step after its addresses.
		if slices.Equal(open.Addrs, h.Addrs) && (len(open.Ports) == 0 || slices.Equal(open.Ports, h.Ports)) {
			open.Ports = h.Ports
			return
		}
		t.end(open, at, "ADD")
	}
	tenure := &Tenure{Holder: h, From: at}
	for _, addr := range h.Addrs {
		if earlier := t.latest[networkAddr{h.Network, addr}]; earlier != nil && earlier.End == "" {
			t.end(earlier, at, Unrecorded)
		}
		t.latest[networkAddr{h.Network, addr}] = tenure
	}
	t.all, t.open[h.key()] = append(t.all, tenure), tenure
}

func (t *timeline) end(tenure *Tenure, at time.Time, how Ending) {
	if at.Before(tenure.From) { // the clock has been set back
		at = tenure.From
	}
	tenure.Until, tenure.End, t.past[tenure.key()] = at, how, true
	delete(t.open, tenure.key())
}

// finish makes the open tenures those of the ledger, however old their ADDs are.
func (t *timeline) finish(recorded []*model.Attachment) {
	now, known := time.Now().UTC().Truncate(time.Microsecond), map[model.Key]bool{}
	t.booted(thisBoot(), now)
	for _, rec := range recorded {
		if known[rec.Key()] = true; t.open[rec.Key()] == nil {
			t.begin(HolderOf(rec), addedAt(rec))
		}
	}
	for key, open := range t.open {
		if !known[key] {
			t.end(open, now, Unrecorded)
		}
	}
}
