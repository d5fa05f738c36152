package inspect

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
)

func (c Commands) dropsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "drops",
		Short:   "List the flows denied in the last hour, or those that audit mode would drop",
		Example: "  " + c.Name + " policy drops",
		Args:    cobra.NoArgs,
	}
	cmd.RunE = c.Run(func(ctx context.Context, _ []string) error {
		drops, err := c.Source.Drops(ctx)
		if err != nil {
			return err
		}
		return c.printDrops(drops)
	})
	return cmd
}

// Drops is what `policy drops` shows.
type Drops struct {
	Flows    []DeniedFlow `json:"drops"`
	Warnings []Warning    `json:"warnings"`
	// InForce is false if there is no policy that could deny anything now.
	InForce bool `json:"policyInForce"`
}

// Shorter returns the drops without the oldest quarter, and false if there are none.
func (d Drops) Shorter() (Drops, bool) {
	had := len(d.Flows)
	d.Flows = d.Flows[:had*3/4]
	return d, had > 0
}

// SortDrops puts the most recent first.
func SortDrops(drops []DeniedFlow) {
	slices.SortStableFunc(drops, func(a, b DeniedFlow) int {
		return cmp.Or(cmp.Compare(a.Seconds, b.Seconds),
			a.FromAddr.Compare(b.FromAddr), a.ToAddr.Compare(b.ToAddr), cmp.Compare(a.Port, b.Port), cmp.Compare(a.To, b.To))
	})
}

func (c Commands) printDrops(drops Drops) error {
	if c.JSON {
		drops.Flows = command.ListOf(drops.Flows)
		return command.PrintJSON(c, drops)
	}
	c.Warn(drops.Warnings)
	if len(drops.Flows) == 0 && !drops.InForce {
		return c.Println("No policy is in force, so nothing is checked or denied.")
	}
	if len(drops.Flows) == 0 {
		return c.Println("No policy has denied anything in the last hour.")
	}
	firstColumn := 0
	if drops.Flows[0].Node == "" {
		firstColumn = 1
	}
	header := []string{"NODE", "FROM", "TO", "PORT", "PACKETS", "LAST", "MODE", "DENIED BECAUSE"}
	table := command.NewTable(header[firstColumn:]...)
	for _, d := range drops.Flows {
		to := nameWithAddr(cmp.Or(strings.Join(d.Domains, ", "), d.To), d.ToAddr)
		packets := strconv.FormatUint(d.Packets, 10)
		if d.Port == LookupPort {
			to, packets = d.To, "-"
		}
		cells := []string{d.Node, nameWithAddr(d.From, d.FromAddr), to, d.Port, packets, strconv.Itoa(d.Seconds) + "s ago", d.Mode, d.Reason}
		table.Add(cells[firstColumn:]...)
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

// LookupPort is the Port of a name that the resolver has refused to look up. To is that name, and there
// is no ToAddr, nor a count of Packets.
const LookupPort = "lookup"

// DeniedFlow is a flow that a policy has denied.
type DeniedFlow struct {
	// Node names the one that has denied it, in a list of several nodes' drops.
	Node string `json:"node,omitempty"`
	File string `json:"file"`
	// Mode is "audit" if such packets pass all the same.
	Mode     string     `json:"mode"`
	From     string     `json:"from"`
	FromAddr netip.Addr `json:"fromAddress"`
	To       string     `json:"to"`
	ToAddr   netip.Addr `json:"toAddress"`
	Port     string     `json:"port"`
	Packets  uint64     `json:"packets"`
	// Domains are the names for which the resolver has given the client that address.
	Domains []string `json:"domains,omitempty"`
	// Seconds is the time since the last packet.
	Seconds int `json:"secondsAgo"`
	// Reason has the rule that applied then. It is empty if that, or who had an address, is not known.
	Reason string `json:"reason,omitempty"`
}
