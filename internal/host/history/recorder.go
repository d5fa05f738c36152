package history

import (
	"cmp"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"sync"
	"time"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/portmap"
)

// Recorder writes the entries of one call or command. It never fails its caller.
type Recorder struct {
	Dir Dir
	By  Actor
	Log *slog.Logger

	// key is that of the call's attachment, and subject its latest record.
	key     model.Key
	subject *model.Attachment
}

// Call is a CNI call that is under way.
type Call struct {
	config.Call
	Network string
	// Step is as in Entry.
	Step string
}

// Begin notes the start of a call. Pass its outcome to end.
func (r *Recorder) Begin(call Call) (end func(error)) {
	r.By = ByCall
	r.key = model.KeyOf(call.ContainerID, call.IfName)
	start := time.Now()
	return func(err error) { r.endCall(call, start, err) }
}

func (r *Recorder) endCall(call Call, start time.Time, err error) {
	e := Entry{Event: Event(call.Command), Step: call.Step, Seconds: secondsSince(start)}
	e.Holder = Holder{Network: call.Network, ContainerID: call.ContainerID, IfName: call.IfName, Job: call.Args.Job()}
	if rec := r.subject; rec != nil {
		e.Holder = HolderOf(rec)
		if rec.Phase == model.Removing {
			e.State = Removed
			e.Since = addedAt(rec)
		} else if rec.Phase == model.Attached && err == nil {
			e.State = Attached
		}
	}
	if err != nil {
		e.Code = cnierr.CodeOf(err)
	} else if isRoutine(e) {
		return
	}
	r.write(e, err)
}

// isRoutine reports whether a call that has succeeded is not worth a line. Some runtimes ask
// for STATUS every few seconds, and a later step tells something new only if it opens ports.
func isRoutine(e Entry) bool {
	opensPorts := e.State == Attached && len(e.Ports) > 0
	return e.Event == Event(config.Status) || (e.Step != "" && !opensPorts)
}

// Saw keeps a record that is being stored, if it is that of the call's attachment.
func (r *Recorder) Saw(rec *model.Attachment) {
	if rec != nil && rec.Key() == r.key {
		r.subject = rec
	}
}

// TookOver notes that rec has taken a host port from another container.
func (r *Recorder) TookOver(rec *model.Attachment, port portmap.Mapping, from string) {
	e := Entry{Event: TakeOver, Holder: HolderOf(rec), Detail: fmt.Sprintf("took host port %s from %s", port, from)}
	e.Ports = []portmap.Mapping{port}
	r.write(e, nil)
}

// Reclaimed notes the removal, begun at start, of something that got no DEL of its own.
func (r *Recorder) Reclaimed(rec *model.Attachment, what string, start time.Time, err error) {
	e := Entry{Event: Reclaim, Holder: HolderOf(rec), State: Removed, Since: addedAt(rec), Detail: what, Seconds: secondsSince(start)}
	r.write(e, err)
}

// Repaired notes a repair, begun at start, if it found any drift.
func (r *Recorder) Repaired(drift []model.Drift, start time.Time, err error) {
	if len(drift) == 0 {
		return
	}
	r.write(Entry{Event: Repair, Changes: model.CountKinds(drift), Detail: model.Summarize(drift), Seconds: secondsSince(start)}, err)
}

func (r *Recorder) write(e Entry, failure error) {
	if Off() {
		return
	}
	e.Version = version
	e.Time = timestamp()
	e.By = cmp.Or(r.By, ByCommand)
	e.Boot = thisBoot()
	if failure != nil {
		e.Error = cnierr.Message(failure)
	}
	// A few long lines must not push all the others out.
	const longest = 1000
	for _, text := range []*string{&e.Network, &e.Job.Namespace, &e.Job.ID, &e.Job.Group, &e.Job.Alloc, &e.Detail, &e.Error} {
		*text = (*text)[:min(len(*text), longest)]
	}
	if err := r.Dir.appendLine(e.line()); err != nil {
		r.Log.Warn("cannot write history", "error", err)
	}
}

// WarmUp does the part of writing an entry that a process needs only once. A call runs it on
// another processor, while it does its own work.
func WarmUp() { Entry{Time: timestamp(), Boot: thisBoot()}.line() }

// timestamp is the present time, as precisely as the log has it.
func timestamp() time.Time { return time.Now().UTC().Truncate(time.Microsecond) }

func secondsSince(start time.Time) float64 { return float64(time.Since(start).Microseconds()) / 1e6 }

// bootTime returns when the host started, going by the clock as it is set now.
func bootTime() time.Time { return time.Now().UTC().Add(-ledger.Now()).Truncate(time.Microsecond) }

// addedAt returns the time of a record's latest ADD. It is zero if that has not finished, or was not ours.
func addedAt(rec *model.Attachment) time.Time {
	if !rec.Published() {
		return time.Time{}
	}
	return bootTime().Add(rec.Order).Truncate(time.Microsecond)
}

// thisBoot returns an ID that changes with every reboot.
var thisBoot = sync.OnceValue(func() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // without it, reboots go unnoticed
	first, _, _ := strings.Cut(string(id), "-")
	return first
})
