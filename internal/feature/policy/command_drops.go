package policy

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
)

func (c commands) dropsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "drops",
		Short:   "List the flows denied in the last hour, or those that audit mode would drop",
		Example: "  nomad-bridge-cni policy drops",
		Args:    cobra.NoArgs,
	}
	cmd.RunE = c.OnHost(func(ctx context.Context, h *reconcile.Host) error {
		contents, err := h.WholeContents()
		if err != nil {
			return err
		}
		realms, err := evaluatorsOf(realmsIn(contents.Snapshot))
		if err != nil {
			return err
		}
		drops, err := deniedFlows(ctx, realms, agesIn(contents))
		if err != nil {
			return err
		}
		return c.printDrops(drops, warningsIn(realms...))
	})
	return cmd
}

func (c commands) printDrops(drops []deniedFlow, warnings []warning) error {
	if c.JSON {
		return command.PrintJSON(c.Program, struct {
			Drops    []deniedFlow `json:"drops"`
			Warnings []warning    `json:"warnings"`
		}{command.ListOf(drops), warnings})
	}
	c.warn(warnings)
	if len(drops) == 0 {
		return c.Println("No policy has denied anything in the last hour.")
	}
	table := command.NewTable("FROM", "TO", "PORT", "PACKETS", "LAST", "MODE", "DENIED BECAUSE")
	for _, d := range drops {
		table.Add(nameWithAddr(d.From, d.FromAddr), nameWithAddr(d.To, d.ToAddr), d.Port,
			strconv.FormatUint(d.Packets, 10), strconv.Itoa(d.Seconds)+"s ago", d.Mode, d.Reason)
	}
	return c.PrintTable(table)
}

// nameWithAddr describes one end of a flow. A machine outside has no other name than its address.
func nameWithAddr(name string, addr netip.Addr) string {
	if name == addr.String() {
		return name
	}
	return cmp.Or(name, "a stopped container") + " at " + addr.String()
}

// deniedFlow is a flow that a policy has denied.
type deniedFlow struct {
	File string `json:"file"`
	// Mode is "audit" if such packets pass all the same.
	Mode     string     `json:"mode"`
	From     string     `json:"from"`
	FromAddr netip.Addr `json:"fromAddress"`
	To       string     `json:"to"`
	ToAddr   netip.Addr `json:"toAddress"`
	Port     string     `json:"port"`
	Packets  uint64     `json:"packets"`
	// Seconds is the time since the last packet.
	Seconds int `json:"secondsAgo"`
	// Reason is empty if the policy or a container has changed since.
	Reason string `json:"reason,omitempty"`
}

// deniedFlows returns what the host's policies have denied of late, the most recent first.
func deniedFlows(ctx context.Context, realms []*spec.Evaluator, age ages) (drops []deniedFlow, err error) {
	for _, d := range realms {
		flows, err := tables.Flows(ctx, d.File)
		if err != nil {
			return nil, err
		}
		for _, f := range flows {
			drop := deniedFlow{
				File: d.File, Mode: d.Mode(),
				From: age.nameAt(d, f.From, f.Age), FromAddr: f.From,
				To: age.nameAt(d, f.To, f.Age), ToAddr: f.To,
				Port: f.Port.String(), Packets: f.Packets, Seconds: int(f.Age.Seconds()),
			}
			if drop.From != "" && drop.To != "" {
				drop.Reason = d.Judge(f.From, f.To, f.Port).Denial(d.Text)
			}
			drops = append(drops, drop)
		}
	}
	slices.SortFunc(drops, func(a, b deniedFlow) int {
		return cmp.Or(cmp.Compare(a.Seconds, b.Seconds),
			a.FromAddr.Compare(b.FromAddr), a.ToAddr.Compare(b.ToAddr), cmp.Compare(a.Port, b.Port))
	})
	return drops, nil
}

// ages says for how long each running container has had its address.
type ages map[netip.Addr]time.Duration

func agesIn(contents reconcile.Contents) ages {
	age := ages{}
	for _, rec := range contents.In(model.Attached) {
		for _, addr := range rec.Addrs() {
			age[addr] = ledger.Now() - rec.Order
		}
	}
	return age
}

// nameAt names whoever had an address some time ago. It returns "" if that was a container
// that has gone since, whether or not another has the address now.
func (a ages) nameAt(d *spec.Evaluator, addr netip.Addr, ago time.Duration) string {
	const tick = 20 * time.Millisecond // The kernel's clock is that coarse.
	age, runs := a[addr]
	startedLater := runs && age+tick < ago
	if d.Vacant(addr) || startedLater {
		return ""
	}
	return d.At(addr).String()
}
