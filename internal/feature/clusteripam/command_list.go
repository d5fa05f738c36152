package clusteripam

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/feature/clusteripam/pool"
	"nomad-bridge-cni/internal/nomad"
)

// The states of a lease that has no allocation to take its state from.
const (
	stateReserved nomad.State = "reserved"
	stateHeld     nomad.State = "held"
)

// leaseRow is a lease with the state of its holder.
type leaseRow struct {
	Network string `json:"network"`
	pool.Entry
	State nomad.State `json:"state"`
}

func rowsOf(ctx context.Context, n *Network) ([]leaseRow, error) {
	entries, err := n.Entries(ctx)
	if err != nil {
		return nil, err
	}
	states, err := n.Nomad.States(ctx)
	if err != nil {
		return nil, err
	}
	rows := make([]leaseRow, len(entries))
	for i, entry := range entries {
		rows[i] = leaseRow{n.Network, entry, stateReserved}
		if entry.Holder.IsAllocation() {
			rows[i].State = cmp.Or(states[entry.Holder.ContainerID], nomad.Forgotten)
		} else if entry.Held() {
			rows[i].State = stateHeld
		}
	}
	return rows, nil
}

func (c *commands) listCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "list",
		Short: "Show who holds which address",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			all := []leaseRow{}
			err := c.each(cmd, func(ctx context.Context, n *Network) error {
				rows, err := rowsOf(ctx, n)
				all = append(all, rows...)
				return err
			})
			switch {
			case err != nil && len(all) == 0:
				return err
			case c.JSON:
				return errors.Join(err, command.PrintJSONLine(c, all))
			}
			return errors.Join(err, c.PrintTable(tableOf(all)))
		},
	}
	cmd.Flags().BoolVar(&c.JSON, "json", false, "print JSON")
	return cmd
}

func tableOf(rows []leaseRow) *command.Table {
	table := command.NewTable("NETWORK", "ADDRESS", "NAME", "STATE", "NODE", "CONTAINER", "JOB", "SINCE")
	for _, r := range rows {
		var name, since string
		if !r.Name.IsZero() {
			name = r.Name.String()
		}
		if r.Held() {
			since = r.Holder.Since.Format(time.RFC3339)
		}
		table.Add(r.Network, r.Addr.String(), name, string(r.State), r.Holder.Node, r.Holder.ContainerID, r.Holder.Job, since)
	}
	return table
}
