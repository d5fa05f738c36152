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
	"github.com/spf13/pflag"

	"nomad-bridge-cni/internal/core/command"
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
	filter := addHistoryFlags(cmd.Flags())
	cmd.RunE = a.OnHost(func(_ context.Context, h *reconcile.Host) error {
		q, err := filter.query()
		if err != nil {
			return err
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

// historyFlags select a part of the history.
type historyFlags struct {
	set         *pflag.FlagSet
	ip, job, at string
	port        int
}

func addHistoryFlags(set *pflag.FlagSet) *historyFlags {
	f := &historyFlags{set: set}
	set.StringVar(&f.ip, "ip", "", "select by a container's `ADDRESS`")
	set.IntVarP(&f.port, "port", "p", 0, "select by host port `N`")
	set.StringVar(&f.job, "job", "", "select by a Nomad `JOB`, given as ID or NAMESPACE/ID")
	set.StringVar(&f.at, "at", "", "select the holders at `TIME`: local as in '2026-03-01 02:30' or 02:30, RFC 3339, or as long ago as 12h")
	return f
}

func (f *historyFlags) query() (history.Query, error) {
	addr, addrErr := netip.ParseAddr(strings.TrimSpace(f.ip))
	q := history.Query{Addr: addr.Unmap(), Port: uint16(f.port), Job: f.job, At: parseMoment(f.at, time.Now())}
	switch {
	case f.set.Changed("ip") && addrErr != nil:
		return q, command.Usagef("--ip: %q is not an IP address; write it like 172.26.80.7", f.ip)
	case f.set.Changed("port") && (f.port < 1 || f.port > 65535):
		return q, command.Usagef("--port: %d is not a port; use 1 to 65535", f.port)
	case f.set.Changed("job") && f.job == "":
		return q, command.Usagef("--job: the name is empty; give ID or NAMESPACE/ID")
	case f.set.Changed("at") && q.At.IsZero():
		return q, command.Usagef("--at: %q is not a time; write it like '2026-03-01 02:30', 02:30, 2026-03-01T02:30:00Z or 12h", f.at)
	}
	return q, nil
}

// parseMoment returns the zero time for text that it does not understand. A time of day
// is the latest such.
func parseMoment(text string, now time.Time) time.Time {
	text = strings.TrimSpace(text)
	if ago, err := time.ParseDuration(strings.TrimPrefix(text, "-")); err == nil {
		return now.Add(-ago)
	}
	text = strings.Replace(text, "T", " ", 1)
	withDate := []string{
		time.DateTime + "Z07:00", time.DateTime + "Z0700", "2006-01-02 15:04Z07:00", time.DateTime, "2006-01-02 15:04", time.DateOnly,
	}
	for _, layout := range withDate {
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
		a.Notef("history is turned off; remove %s to turn it on", history.OffSwitch)
	}
	if !q.At.IsZero() && q.At.Before(answer.Begins) {
		a.Notef("the history begins at %s, so holders before that may be missing", localTime(answer.Begins))
	} else if !q.At.IsZero() && q.At.Before(answer.CompleteSince) {
		a.Notef("the history is complete only since %s, so earlier holders of busy jobs may be missing", localTime(answer.CompleteSince))
	}
	if a.JSON {
		return command.PrintJSON(a.Program, answer)
	}
	if answer.Skipped > 0 {
		a.Notef("skipped %s that could not be read", command.Count(answer.Skipped, "line"))
	}
	var err error
	if q != (history.Query{}) {
		err = a.printHolders(answer.Holders)
		if len(answer.Events) == 0 {
			return err
		}
		err = errors.Join(err, a.Println(""))
	}
	return errors.Join(err, a.printEvents(answer.Events))
}

func (a *app) printEvents(events []history.Entry) error {
	table := command.NewTable("TIME", "EVENT", "NETWORK", "NAMESPACE", "JOB", "ALLOCATION", "ADDRESSES", "PORTS", "TOOK", "NOTE")
	for _, e := range events {
		note, colour := e.Detail, command.Plain
		if e.Error != "" {
			note = strings.TrimPrefix(note+"; failed: "+e.Error, "; ")
			colour = command.Red
		}
		took := time.Duration(e.Seconds * float64(time.Second)).Round(time.Millisecond)
		cells := []string{localTime(e.Time), strings.TrimSpace(string(e.Event) + " " + e.Step)}
		cells = append(cells, holderCells(e.Holder)...)
		cells = append(cells, took.String(), note)
		table.AddColoured(colour, cells...)
	}
	return a.PrintTable(table)
}

func (a *app) printHolders(holders []history.Tenure) error {
	if len(holders) == 0 {
		return a.Println("No holder is on record.")
	}
	table := command.NewTable("NETWORK", "NAMESPACE", "JOB", "ALLOCATION", "ADDRESSES", "PORTS", "FROM", "UNTIL")
	for _, t := range holders {
		until := "now"
		if t.End != "" {
			until = fmt.Sprintf("%s (%s)", localTime(t.Until), t.End)
		}
		table.Add(append(holderCells(t.Holder), localTime(t.From), until)...)
	}
	return a.PrintTable(table)
}

func holderCells(h history.Holder) []string {
	alloc := cmp.Or(h.Job.Alloc, h.ContainerID)
	return []string{h.Network, h.Job.Namespace, h.Job.ID, alloc, command.CommaList(h.Addrs), portSummary(h.Ports)}
}

func localTime(at time.Time) string {
	if at.IsZero() {
		return ""
	}
	return at.Local().Format(time.DateTime)
}
