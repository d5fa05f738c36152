package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/history"
	"nomad-bridge-cni/internal/host/ledger"
)

func (a *app) historyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "history",
		Short: "Show who had an address or a host port, and when",
		Long: `Print the calls, failures, port take-overs, reclaims and repairs on this host, oldest
first. With a filter, first print who held what it selects, from when until when.`,
		Example: `  nomad-bridge-cni history --ip 172.26.80.7 --at '2026-03-01 02:30'
  nomad-bridge-cni history --port 8080 --at 12h
  nomad-bridge-cni history --job prod/shop`,
		Args: cobra.NoArgs,
	}
	flags := cmd.Flags()
	ip := flags.String("ip", "", "select by a container's `ADDRESS`")
	port := flags.IntP("port", "p", 0, "select by host port `N`")
	job := flags.String("job", "", "select by a Nomad `JOB`, given as ID or NAMESPACE/ID")
	at := flags.String("at", "", "select the holders at `TIME`: local as in '2026-03-01 02:30' or 02:30, RFC 3339, or as long ago as 12h")
	cmd.RunE = a.onHost(func(_ context.Context, h *reconcile.Host) (err error) {
		q := history.Query{Port: uint16(*port), Job: *job}
		if q.Addr, err = netip.ParseAddr(strings.TrimSpace(*ip)); err != nil && flags.Changed("ip") {
			return usagef("--ip: %q is not an IP address; write it like 172.26.80.7", *ip)
		}
		if q.Addr = q.Addr.Unmap(); flags.Changed("port") && (*port < 1 || *port > 65535) {
			return usagef("--port: %d is not a port; use 1 to 65535", *port)
		}
		if flags.Changed("job") && *job == "" {
			return usagef("--job: the name is empty; give ID or NAMESPACE/ID")
		}
		if q.At = parseMoment(*at, time.Now()); q.At.IsZero() && flags.Changed("at") {
			return usagef("--at: %q is not a time; write it like '2026-03-01 02:30', 02:30, 2026-03-01T02:30:00Z or 12h", *at)
		}
		recorded, _, err := h.Store.All(ledger.Ready)
		answer, readErr := h.History.Dir.Ask(q, recorded)
		if err := errors.Join(err, readErr); err != nil {
			return err
		}
		return a.printHistory(q, answer)
	})
	return cmd
}

// parseMoment returns the zero time for text that it does not understand. A time of day
// is the latest such.
func parseMoment(text string, now time.Time) time.Time {
	text = strings.TrimSpace(text)
	if ago, err := time.ParseDuration(strings.TrimPrefix(text, "-")); err == nil {
		return now.Add(-ago)
	}
	text = strings.Replace(text, "T", " ", 1)
	for _, layout := range []string{time.DateTime + "Z07:00", time.DateTime + "Z0700", "2006-01-02 15:04Z07:00", time.DateTime, "2006-01-02 15:04", time.DateOnly} {
		if at, err := time.ParseInLocation(layout, text, now.Location()); err == nil {
			return at
		}
	}
	for _, layout := range []string{time.TimeOnly, "15:04"} {
		if at, err := time.ParseInLocation(time.DateOnly+" "+layout, now.Format(time.DateOnly)+" "+text, now.Location()); err == nil {
			if at.After(now) {
				return at.AddDate(0, 0, -1)
			}
			return at
		}
	}
	return time.Time{}
}

func (a *app) printHistory(q history.Query, answer history.Answer) error {
	if history.Off() {
		a.notef("history is turned off; remove %s to turn it on", history.OffSwitch)
	}
	if !q.At.IsZero() && q.At.Before(answer.Begins) {
		a.notef("the history begins at %s, so holders before that may be missing", localTime(answer.Begins))
	} else if !q.At.IsZero() && q.At.Before(answer.CompleteSince) {
		a.notef("the history is complete only since %s, so earlier holders of busy jobs may be missing", localTime(answer.CompleteSince))
	}
	if a.json {
		return printJSON(a, answer)
	}
	if answer.Skipped > 0 {
		a.notef("skipped %s that could not be read", count(answer.Skipped, "line"))
	}
	var err error
	if q != (history.Query{}) {
		err = a.printHolders(answer.Holders)
		if len(answer.Events) == 0 {
			return err
		}
		err = errors.Join(err, a.println(""))
	}
	rows := make([]row, len(answer.Events))
	for i, e := range answer.Events {
		note, c := e.Detail, plain
		if e.Error != "" {
			note, c = strings.TrimPrefix(note+"; failed: "+e.Error, "; "), red
		}
		took := time.Duration(e.Seconds * float64(time.Second)).Round(time.Millisecond)
		rows[i] = row{append(append([]string{localTime(e.Time), strings.TrimSpace(string(e.Event) + " " + e.Step)}, holderCells(e.Holder)...), took.String(), note), c}
	}
	return errors.Join(err, a.printTable([]string{"TIME", "EVENT", "NETWORK", "NAMESPACE", "JOB", "ALLOCATION", "ADDRESSES", "PORTS", "TOOK", "NOTE"}, rows))
}

func (a *app) printHolders(holders []history.Tenure) error {
	if len(holders) == 0 {
		return a.println("No holder is on record.")
	}
	rows := make([]row, len(holders))
	for i, t := range holders {
		until := "now"
		if t.End != "" {
			until = fmt.Sprintf("%s (%s)", localTime(t.Until), t.End)
		}
		rows[i].cells = append(holderCells(t.Holder), localTime(t.From), until)
	}
	return a.printTable([]string{"NETWORK", "NAMESPACE", "JOB", "ALLOCATION", "ADDRESSES", "PORTS", "FROM", "UNTIL"}, rows)
}

func holderCells(h history.Holder) []string {
	return []string{h.Network, h.Job.Namespace, h.Job.ID, cmp.Or(h.Job.Alloc, h.ContainerID), commaList(h.Addrs), portSummary(h.Ports)}
}

func localTime(at time.Time) string {
	if at.IsZero() {
		return ""
	}
	return at.Local().Format(time.DateTime)
}
