package cli

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/feature/clusteripam"
	"nomad-bridge-cni/internal/feature/clusteripam/pool"
	"nomad-bridge-cni/internal/nomad"
)

// The states of a lease that has no allocation to take its state from.
const (
	reserved nomad.State = "reserved"
	held     nomad.State = "held"
)

// row is a lease with the state of its holder.
type row struct {
	Network string `json:"network"`
	pool.Entry
	State nomad.State `json:"state"`
}

func rowsOf(ctx context.Context, n *clusteripam.Network) ([]row, error) {
	entries, err := n.Entries(ctx)
	if err != nil {
		return nil, err
	}
	states, err := n.Nomad.States(ctx)
	if err != nil {
		return nil, err
	}
	rows := make([]row, len(entries))
	for i, entry := range entries {
		rows[i] = row{n.Network, entry, reserved}
		if entry.Holder.IsAllocation() {
			rows[i].State = cmp.Or(states[entry.Holder.ContainerID], nomad.Forgotten)
		} else if entry.Held() {
			rows[i].State = held
		}
	}
	return rows, nil
}

func (o *options) list() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "list",
		Short: "Show who holds which address",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			all := []row{}
			err := o.each(cmd, func(ctx context.Context, n *clusteripam.Network) error {
				rows, err := rowsOf(ctx, n)
				all = append(all, rows...)
				return err
			})
			switch {
			case err != nil && len(all) == 0:
				return err
			case o.JSON:
				return errors.Join(err, command.PrintJSONLine(&o.Program, all))
			}
			return errors.Join(err, o.PrintTable(tableOf(all)))
		},
	}
	cmd.Flags().BoolVar(&o.JSON, "json", false, "print JSON")
	return cmd
}

func tableOf(rows []row) *command.Table {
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
