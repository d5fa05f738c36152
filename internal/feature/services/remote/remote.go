// Package remote is `nomad-bridge services`. It builds on every system.
//
// Every node knows every service, but the whole list may not fit in one answer, and only an instance's own node
// knows why it is not ready. So each node tells of its own instances, and of those that no agent watches.
package remote

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/toolcommand"
	"nomad-bridge-cni/internal/feature/services/catalog"
	"nomad-bridge-cni/internal/feature/services/listing"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad/inquiry"
)

// ShareQuestion asks for a node's share of the list.
var ShareQuestion = inquiry.Question[Share]{Topic: "services"}

// Share is a node's part of the list of services.
type Share struct {
	// Serves is false on a node that has no network with services.
	Serves   bool              `json:"serves"`
	Services []listing.Service `json:"services"`
}

// ShareOf returns that of the node with a Nomad client's ID.
func ShareOf(services []catalog.Service, client string) Share {
	share := Share{Serves: true}
	toldByAnother := func(i listing.Instance) bool { return i.Node != client && i.State != catalog.Unwatched }
	for _, s := range services {
		listed := listing.Of([]catalog.Service{s}).Services[0]
		listed.Instances = slices.DeleteFunc(listed.Instances, toldByAnother)
		if len(listed.Instances) > 0 || len(s.Instances) == 0 {
			share.Services = append(share.Services, listed)
		}
	}
	return share
}

// Shorter implements inquiry.Shortener.
func (s Share) Shorter() (Share, bool) {
	s.Services = s.Services[:len(s.Services)*3/4]
	return s, len(s.Services) > 0
}

// Feature is service names and addresses, as nomad-bridge lists them.
type Feature struct{}

// ToolCommands implements toolcommand.Commander.
func (Feature) ToolCommands(p *toolcommand.Program) []*cobra.Command {
	cmd := &cobra.Command{
		Use:   "services [NAME]",
		Short: "List the services with their addresses, and say why an instance is not ready",
		Long: `List Nomad's services as the nodes have them in force, and the instances that get no
traffic or are not ready. With a name, like api or api.prod, list all instances of that service.`,
		Example: "  nomad-bridge services\n  nomad-bridge services api.prod",
		Args:    cobra.MaximumNArgs(1),
	}
	cmd.RunE = p.Run(func(ctx context.Context, names []string) error { return listServices(ctx, p, names) })
	return []*cobra.Command{cmd}
}

func listServices(ctx context.Context, p *toolcommand.Program, names []string) error {
	var m merger
	err := toolcommand.Ask(ctx, p, ShareQuestion, func(n inquiry.Node, share Share) { m.add(n.Client, share) })
	switch {
	case err != nil:
		return err
	case !m.serves:
		return errors.New(`no node that has answered has services; they need "services": {} in a conflist`)
	case len(names) == 0:
		return listing.Print(&p.Program, m.list(), false)
	}
	list := m.list().Select(names[0])
	if len(list.Services) == 0 {
		return command.Usagef("no service is named %.200q; leave out the name to list them", names[0])
	}
	return listing.Print(&p.Program, list, true)
}

// merger puts shares together. The zero value has none.
type merger struct {
	serves   bool
	services map[catalog.Name]listing.Service
}

// add takes the share of the node with a client's ID. What a node says of its own instance counts over what others do.
func (m *merger) add(client string, share Share) {
	m.serves = m.serves || share.Serves
	if m.services == nil {
		m.services = map[catalog.Name]listing.Service{}
	}
	for _, s := range share.Services {
		known := m.services[s.Name]
		known.Name = s.Name
		known.Note = cmp.Or(known.Note, s.Note)
		known.Addrs = model.Union(known.Addrs, s.Addrs...)
		for _, i := range s.Instances {
			at, found := slices.BinarySearchFunc(known.Instances, i, compareInstances)
			switch {
			case !found:
				known.Instances = slices.Insert(known.Instances, at, i)
			case i.Node == client:
				known.Instances[at] = i
			}
		}
		m.services[s.Name] = known
	}
}

func compareInstances(a, b listing.Instance) int {
	return cmp.Or(a.At.Compare(b.At), cmp.Compare(a.Job.Alloc, b.Job.Alloc))
}

func (m *merger) list() listing.List {
	list := listing.List{Services: []listing.Service{}}
	for _, name := range slices.SortedFunc(maps.Keys(m.services), catalog.Name.Compare) {
		s := m.services[name]
		s.Addrs = command.ListOf(s.Addrs)
		s.Instances = command.ListOf(s.Instances)
		slices.SortFunc(s.Addrs, netip.Addr.Compare)
		list.Services = append(list.Services, s)
	}
	return list
}
