package cli

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/pkg/portmap"
)

type attachment struct {
	Network     string            `json:"network"`
	ContainerID string            `json:"containerID"`
	IfName      string            `json:"ifName"`
	Netns       string            `json:"netns"`
	Namespace   string            `json:"namespace"`
	Job         string            `json:"job"`
	Group       string            `json:"group"`
	Alloc       string            `json:"alloc"`
	Address     netip.Addr        `json:"address"`
	Addresses   []netip.Addr      `json:"addresses"`
	Ports       []portmap.Mapping `json:"ports"`
	Owner       reconcile.Owner   `json:"owner"`
	Warnings    []string          `json:"warnings"`
}

func (a *app) listCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "list",
		Short: "List attachments, their addresses and ports, and whether their owners live",
		Example: `  nomad-bridge-cni list
  nomad-bridge-cni list --prometheus --output /var/lib/node_exporter/nomad-bridge-cni.prom`,
		Args: cobra.NoArgs,
	}
	metrics := cmd.Flags().Bool("prometheus", false, "print pool use, attachments and drift as Prometheus metrics")
	output := cmd.Flags().StringP("output", "o", "", "with --prometheus, replace `FILE` atomically instead of printing")
	cmd.RunE = a.OnHost(func(ctx context.Context, h *reconcile.Host) error {
		switch {
		case *metrics && a.JSON:
			return command.Usagef("--prometheus and --json are two formats; choose one")
		case *metrics:
			return a.writeMetrics(ctx, h, *output)
		case *output != "":
			return command.Usagef("--output is for --prometheus; add that, or redirect the output")
		}
		contents, err := h.Contents()
		if err != nil {
			return err
		}
		return a.printAttachments(attachmentsOf(contents))
	})
	return cmd
}

func attachmentsOf(contents reconcile.Contents) []attachment {
	list := []attachment{}
	for rec, owner := range contents.Owners() {
		list = append(list, attachment{
			Network: rec.Network.Name, ContainerID: rec.ContainerID, IfName: rec.IfName, Netns: rec.Sandbox.Path,
			Namespace: rec.Job.Namespace, Job: rec.Job.ID, Group: rec.Job.Group, Alloc: rec.Job.Alloc,
			Address: rec.Advertised(), Addresses: command.ListOf(rec.Addrs()), Ports: command.ListOf(rec.Ports.Mappings),
			Owner: owner, Warnings: command.ListOf(rec.Warnings),
		})
	}
	slices.SortFunc(list, func(a, b attachment) int {
		return cmp.Or(cmp.Compare(a.Network, b.Network), a.Address.Compare(b.Address), cmp.Compare(a.ContainerID, b.ContainerID))
	})
	return list
}

func (a *app) printAttachments(list []attachment) error {
	if a.JSON {
		return command.PrintJSON(a.Program, struct {
			Attachments []attachment `json:"attachments"`
		}{list})
	}
	colours := map[reconcile.Owner]command.Colour{
		reconcile.OwnerAlive:   command.Green,
		reconcile.OwnerDead:    command.Red,
		reconcile.OwnerPending: command.Yellow,
		reconcile.OwnerUnknown: command.Yellow,
	}
	table := command.NewTable("NETWORK", "NAMESPACE", "JOB", "ALLOCATION", "ADDRESS", "PORTS", "OWNER")
	for _, at := range list {
		address, _ := at.Address.MarshalText() // empty if there is none
		// Nomad's container ID is the allocation's, even in releases that send no labels.
		alloc := cmp.Or(at.Alloc, at.ContainerID)
		table.AddColoured(colours[at.Owner],
			at.Network, at.Namespace, at.Job, alloc, string(address), portSummary(at.Ports), string(at.Owner))
	}
	return a.PrintTable(table)
}

// portSummary writes Nomad's pair of mappings as one, as in "8080->80/tcp+udp".
func portSummary(mappings []portmap.Mapping) string {
	const most = 4
	var order []string
	protocols := map[string][]string{}
	for _, m := range mappings {
		host, _, _ := strings.Cut(m.String(), "/")
		path := fmt.Sprintf("%s->%d", host, m.ContainerPort)
		if protocols[path] == nil {
			order = append(order, path)
		}
		protocols[path] = append(protocols[path], string(m.Protocol))
	}
	var parts []string
	for _, path := range order[:min(len(order), most)] {
		parts = append(parts, path+"/"+strings.Join(protocols[path], "+"))
	}
	if len(order) > most {
		parts = append(parts, fmt.Sprintf("+%d", len(order)-most))
	}
	return strings.Join(parts, ",")
}
