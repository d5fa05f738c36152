// Package listing is the list of services as the commands show it. It builds for every operating system.
package listing

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/feature/services/catalog"
	"nomad-bridge-cni/internal/model"
)

// List is what `services --json` prints. Its fields are a public promise.
type List struct {
	Services []Service `json:"services"`
}

// Service is one name.
type Service struct {
	catalog.Name
	Addrs     []netip.Addr `json:"addresses"`
	Instances []Instance   `json:"instances"`
	// Note says what is unusual about it.
	Note string `json:"note,omitempty"`
}

// Instance is one registration.
type Instance struct {
	At netip.AddrPort `json:"address"`
	// Container is where At leads, if that is a mapped port which the node knows.
	Container netip.AddrPort `json:"container,omitzero"`
	Job       model.Job      `json:"job"`
	Node      string         `json:"node"`
	State     catalog.State  `json:"state"`
	// Traffic means that it gets new connections.
	Traffic bool `json:"traffic"`
	// Reason says why it is not ready, or cannot be used.
	Reason string `json:"reason,omitempty"`
}

// Of returns the list of these services, in their order.
func Of(services []catalog.Service) List {
	list := List{Services: make([]Service, 0, len(services))}
	for _, s := range services {
		listed := Service{Name: s.Name, Addrs: command.ListOf(s.Addrs), Instances: []Instance{}, Note: noteOn(s)}
		counted := s.Counted()
		for _, i := range s.Instances {
			_, isCounted := slices.BinarySearchFunc(counted, i, catalog.Instance.Compare)
			hasAddr := s.Addr(model.FamilyOf(i.At.Addr())).IsValid()
			listed.Instances = append(listed.Instances, Instance{
				At: i.At, Container: i.Via.To, Job: i.Job, Node: i.Node, State: i.State,
				Traffic: isCounted && hasAddr && i.Obstacle() == "",
				Reason:  cmp.Or(i.Obstacle(), i.Reason),
			})
		}
		list.Services = append(list.Services, listed)
	}
	return list
}

func noteOn(s catalog.Service) string {
	isFit := func(i catalog.Instance) bool { return i.State.TakesTraffic() }
	switch {
	case s.Lacks(model.IPv4):
		return "no IPv4 address is free"
	case s.Lacks(model.IPv6):
		return "no IPv6 address is free, or no network has IPv6"
	case s.Omitted > 0:
		return command.Count(s.Omitted, "instance") + " beyond the limit"
	case len(s.Instances) == 0:
		return "no instance, so connections are refused"
	case !slices.ContainsFunc(s.Instances, isFit):
		return "none is ready, so all get traffic"
	}
	return ""
}

// Select returns the services that a name stands for. That is a service in any namespace, or is like "api.prod".
func (l List) Select(name string) List {
	isOther := func(s Service) bool { return s.Service != name && s.String() != name }
	return List{Services: slices.DeleteFunc(slices.Clone(l.Services), isOther)}
}

// Print writes the list as JSON if the program was asked for that. Otherwise it writes a table of the services,
// and one of their instances. Unless everyInstance is set, that has only those which are not in order.
func Print(p *command.Program, list List, everyInstance bool) error {
	if p.JSON {
		return command.PrintJSON(p, list)
	}
	services := command.NewTable("SERVICE", "ADDRESS", "READY", "NOTE")
	instances := command.NewTable("SERVICE", "INSTANCE", "CONTAINER", "ALLOCATION", "NODE", "TRAFFIC", "STATE")
	for _, s := range list.Services {
		ready := 0
		for _, i := range s.Instances {
			if i.inOrder() {
				ready++
			}
			if everyInstance || !i.inOrder() {
				instances.Add(i.cells(s.Name)...)
			}
		}
		services.Add(s.String(), command.CommaList(s.Addrs), fmt.Sprintf("%d/%d", ready, len(s.Instances)), s.Note)
	}
	if err := p.PrintTable(services); err != nil || instances.Len() == 0 {
		return err
	}
	if err := p.Println(); err != nil {
		return err
	}
	return p.PrintTable(instances)
}

func (i Instance) inOrder() bool { return i.Traffic && i.State.TakesTraffic() }

func (i Instance) cells(service catalog.Name) []string {
	traffic, state := "no", string(i.State)
	if i.Traffic {
		traffic = "yes"
	}
	if i.Reason != "" {
		state += ": " + i.Reason
	}
	return []string{service.String(), cellOf(i.At), cellOf(i.Container), shortID(i.Job.Alloc), shortID(i.Node), traffic, state}
}

func cellOf(at netip.AddrPort) string {
	if !at.IsValid() {
		return ""
	}
	return at.String()
}

// shortID returns as much of an ID as Nomad's own commands show.
func shortID(id string) string { return fmt.Sprintf("%.8s", id) }
