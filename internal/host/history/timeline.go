package history

import (
	"net/netip"
	"slices"
	"time"

	"nomad-bridge-cni/internal/model"
)

// timeline turns entries into tenures.
type timeline struct {
	all  []*Tenure
	open map[model.Key]*Tenure
	// latest is the last tenure of each address.
	latest map[networkAddr]*Tenure
	// past has the attachments of which a tenure has ended.
	past map[model.Key]bool
	boot string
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
	switch e.State {
	case Attached:
		t.begin(e.Holder, e.Time)
	case Removed:
		t.remove(e)
	}
}

// remove ends the tenure of an entry's attachment. If the log lacks the attachment's ADD,
// the entry itself tells of the whole tenure.
func (t *timeline) remove(e Entry) {
	if open := t.open[e.key()]; open != nil {
		t.end(open, e.Time, Ending(e.Event))
		return
	}
	wasAttached := len(e.Addrs) > 0 && (!e.Since.IsZero() || e.Event == "DEL")
	if wasAttached && !t.past[e.key()] {
		t.all = append(t.all, &Tenure{Holder: e.Holder, From: e.Since, Until: e.Time, End: Ending(e.Event)})
		t.past[e.key()] = true
	}
}

// booted ends every tenure if the host has rebooted by then.
func (t *timeline) booted(boot string, by time.Time) {
	if boot == t.boot {
		return
	}
	t.boot = boot
	if boot == thisBoot() && bootTime().Before(by) {
		by = bootTime()
	}
	for _, open := range t.open {
		t.end(open, by, Reboot)
	}
}

func (t *timeline) begin(h Holder, at time.Time) {
	if open := t.open[h.key()]; open != nil {
		// An attachment that is made by several calls gets its ports later than its addresses.
		samePorts := len(open.Ports) == 0 || slices.Equal(open.Ports, h.Ports)
		if samePorts && slices.Equal(open.Addrs, h.Addrs) {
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
	t.all = append(t.all, tenure)
	t.open[h.key()] = tenure
}

func (t *timeline) end(tenure *Tenure, at time.Time, how Ending) {
	if at.Before(tenure.From) { // the clock has been set back
		at = tenure.From
	}
	tenure.Until = at
	tenure.End = how
	t.past[tenure.key()] = true
	delete(t.open, tenure.key())
}

// finish makes the open tenures those of the ledger, however old their ADDs are.
func (t *timeline) finish(recorded []*model.Attachment) {
	now := timestamp()
	known := map[model.Key]bool{}
	t.booted(thisBoot(), now)
	for _, rec := range recorded {
		known[rec.Key()] = true
		if t.open[rec.Key()] == nil {
			t.begin(HolderOf(rec), addedAt(rec))
		}
	}
	for key, open := range t.open {
		if !known[key] {
			t.end(open, now, Unrecorded)
		}
	}
}
