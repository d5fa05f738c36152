package services

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/hostcommand"
	"nomad-bridge-cni/internal/feature/services/listing"
)

// PluginCommands brings `services`.
func (Feature) PluginCommands(p *hostcommand.Program) []*cobra.Command {
	cmd := &cobra.Command{
		Use:   "services [NAME]",
		Short: "List the services with their addresses, and say why an instance is not ready",
		Long: `List Nomad's services as this node has them in force, and the instances that get no
traffic or are not ready. With a name, like api or api.prod, list all instances of that service.`,
		Example: `  nomad-bridge-cni services
  nomad-bridge-cni services api.prod`,
		Args: cobra.MaximumNArgs(1),
	}
	cmd.RunE = p.Run(func(_ context.Context, args []string) error { return listServices(p, args) })
	return []*cobra.Command{cmd}
}

func listServices(p *hostcommand.Program, names []string) error {
	h, err := p.OpenHost()
	if err != nil {
		return err
	}
	files := FilesIn(h.Store)
	switch {
	case !files.Exist():
		p.Notef(`this node has no services: they need "%s": {} in a conflist, and a running %s that reaches Nomad`, Key, duty.AgentName)
	case !duty.AgentRuns():
		p.Notef("%s is not running, so this list may be out of date", duty.AgentName)
	}
	all, damage := files.All()
	list := listing.Of(all)
	if len(names) == 0 {
		return errors.Join(listing.Print(&p.Program, list, false), damage)
	}
	list = list.Select(names[0])
	if len(list.Services) == 0 && damage == nil {
		return command.Usage(fmt.Errorf("no service is named %.200q; leave out the name to list them", names[0]))
	}
	return errors.Join(listing.Print(&p.Program, list, true), damage)
}
