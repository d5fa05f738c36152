package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/toolcommand"
	"nomad-bridge-cni/internal/feature/policy/inspect"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/textfile"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad/inquiry"
)

// RealmFor implements inspect.Source. A file may be meant for any network, so the realm has them all.
func (c commands) RealmFor(ctx context.Context, _ string) (*spec.Realm, error) {
	if *c.offline {
		return nil, nil
	}
	s, askErr := c.takeSurvey(ctx)
	networks, err := s.named("")
	if err := cmp.Or(askErr, err); err != nil {
		return nil, fmt.Errorf("the file is valid, but cannot be compared with the running jobs, which --offline leaves out: %w", err)
	}
	return new(s.realm(networks)), nil
}

// document is a valid policy, with its text and the name by which messages cite it.
type document struct {
	*spec.Policy
	name, text string
}

func readDraft(file string) (document, error) {
	data, err := textfile.ReadRegular(file, spec.MaxSize)
	if err != nil {
		return document{}, command.Usage(err)
	}
	p, err := spec.Parse(string(data))
	if fault, faulty := errors.AsType[*spec.Error](err); faulty {
		return document{}, inspect.Faulty(file, fault)
	}
	return document{p, file, string(data)}, err
}

// in applies the policy to a realm.
func (d document) in(realm spec.Realm, host inspect.HostFacts) *spec.Evaluator {
	realm.File, realm.Text = d.name, d.text
	return d.In(realm, host.Addrs)
}

// View implements inspect.Source.
func (c commands) View(ctx context.Context, flags inspect.ViewFlags) (v inspect.View, err error) {
	var shown document
	if flags.Draft != "" {
		shown, err = readDraft(flags.Draft)
		if err != nil {
			return v, err
		}
	}
	s, err := c.takeSurvey(ctx)
	if err != nil {
		return v, err
	}
	networks, err := s.realmNetworks(flags.Network)
	if err != nil {
		return v, err
	}
	current, err := c.policyOf(ctx, s, networks)
	if err != nil {
		return v, err
	}
	shown = cmp.Or(shown, current)
	if shown.text == "" {
		return v, command.Usagef("no policy is in force on any node that has answered; push one, or try a file with --file")
	}

	if len(flags.Ends) > 0 {
		v, err = c.viewBetween(ctx, shown, networks, flags.Ends[0], flags.Ends[1])
	} else {
		v.Evaluator = shown.in(s.realm(networks), inspect.HostFacts{})
	}
	v.InForce = current.Policy
	return v, err
}

// policyOf returns the one that most nodes of some networks have in force, and warns of the other nodes.
// If there is none, it allows everything and has no text.
func (c commands) policyOf(ctx context.Context, s survey, networks []string) (document, error) {
	usual := s.usual(networks)
	if usual.revision == "" {
		return document{Policy: &spec.Policy{}}, nil
	}
	var others []string
	for policy, names := range s.nodesOf(networks) {
		if policy.revision != usual.revision {
			others = model.Union(others, names...)
		}
	}
	if len(others) > 0 {
		slices.Sort(others)
		c.Notef("warning: this goes by revision %s, which is not in force on %s", usual.revision, command.Few(others))
	}

	text, err := c.textOf(ctx, usual)
	if err != nil {
		return document{}, err
	}
	p, err := spec.Parse(text)
	if err != nil {
		return document{}, fmt.Errorf("cannot read the policy in force, %s: %w; upgrade %s", usual.origin, err, c.Name)
	}
	return document{p, usual.String(), text}, nil
}

// textOf asks the nodes only for a text that its variable does not have.
func (c commands) textOf(ctx context.Context, policy inForce) (string, error) {
	client, err := c.Client()
	if err != nil {
		return "", err
	}
	if policy.variable != "" {
		v, err := client.Read(ctx, policy.variable)
		if err != nil || RevisionOf(textIn(v)) == policy.revision {
			return textIn(v), err
		}
	}
	var found string
	err = toolcommand.Ask(ctx, c.Program, TextsQuestion, func(_ inquiry.Node, texts []string) {
		for _, text := range texts {
			if found == "" && RevisionOf(text) == policy.revision {
				found = text
			}
		}
	})
	if err == nil && found == "" {
		err = fmt.Errorf("no node has sent the text of revision %s; run this again if the policy has just changed", policy.revision)
	}
	return found, err
}

// host is a node's answer to HostQuestion.
type host struct {
	inspect.HostFacts
	name string
	// closeness is greatest for the node that has both ends of a connection, and then for the server's.
	closeness int
}

// viewBetween returns the view of the node that is closest to a connection, since a host's own rules have a say too.
func (c commands) viewBetween(ctx context.Context, policy document, networks []string, from, to string) (v inspect.View, err error) {
	var closest *host
	var others []inspect.HostFacts
	err = toolcommand.Ask(ctx, c.Program, HostQuestion, func(node inquiry.Node, facts inspect.HostFacts) {
		h := &host{HostFacts: facts.Only(networks), name: node.Name}
		for _, a := range h.Allocations {
			v.Outsiders = append(v.Outsiders, a.Outsider)
		}
		if h.Unchecked != "" {
			v.Unchecked = max(v.Unchecked, fmt.Sprintf("on %s: %s", h.name, h.Unchecked))
		}
		if len(h.Networks) == 0 {
			return
		}
		if h.Has(to) {
			h.closeness += 2
		}
		if h.Has(from) {
			h.closeness++
		}
		if closest == nil || cmp.Or(h.closeness-closest.closeness, cmp.Compare(closest.name, h.name)) > 0 {
			closest, h = h, closest
		}
		if h != nil {
			others = append(others, h.HostFacts)
		}
	})
	if closest == nil {
		return v, cmp.Or(err, errors.New("no node of the network has answered"))
	}
	c.Notef("this is the view of node %s", closest.name)
	v.Firewall = closest.Firewall
	v.Evaluator = policy.in(closest.RealmAmong(others), closest.HostFacts)
	if err == nil && v.NamesService(to) {
		v.Services, err = c.services(ctx)
	}
	return v, err
}

// services returns each service once, with the instances of all nodes.
func (c commands) services(ctx context.Context) ([]model.Service, error) {
	byName := map[string]model.Service{}
	err := toolcommand.Ask(ctx, c.Program, ServicesQuestion, func(_ inquiry.Node, services []model.Service) {
		for _, s := range services {
			known := byName[s.Name]
			s.Addrs = model.Union(known.Addrs, s.Addrs...)
			s.Instances = model.Union(known.Instances, s.Instances...)
			slices.SortFunc(s.Instances, netip.AddrPort.Compare)
			byName[s.Name] = s
		}
	})
	return slices.Collect(maps.Values(byName)), err
}
