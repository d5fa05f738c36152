package toolcommand

import (
	"cmp"
	"context"
	"errors"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad/inquiry"
)

// ErrNoAnswer is the error of a question that no node has answered.
var ErrNoAnswer = errors.New("no node has answered; check that the agents run and can reach Nomad, " +
	"and that NOMAD_NAMESPACE is the namespace of their variables")

// Ask passes each node's answer to take as it comes in, one call at a time. It fails if there is none at all.
func Ask[T any](ctx context.Context, p *Program, q inquiry.Question[T], take func(inquiry.Node, T)) error {
	return Watch(ctx, p, q, take, func(int) bool { return true })
}

// Watch is Ask that goes on as inquiry.Watch does.
func Watch[T any](ctx context.Context, p *Program, q inquiry.Question[T], take func(inquiry.Node, T), enough func(awaited int) bool) error {
	if p.patience <= 0 {
		return command.Usagef("--wait: %s is not a positive duration; write it like 5s", p.patience)
	}
	if p.roll == nil {
		if err := p.expectAll(ctx); err != nil {
			return err
		}
	}
	asker := inquiry.Asker{Store: p.client, Roll: *p.roll, Patience: p.patience, GivenUp: p.unanswered}
	outcome, err := inquiry.Watch(ctx, asker, q, take, enough)
	p.NoteUnanswered(outcome.Unanswered...)
	if err == nil && outcome.Answered == 0 {
		return ErrNoAnswer
	}
	return err
}

// expectAll puts on the roll the nodes that the features know, and every client of Nomad that has the plugin.
func (p *Program) expectAll(ctx context.Context) error {
	if err := p.ExpectMembers(ctx); err != nil {
		return err
	}
	machines, err := p.client.MachinesWithPlugin(ctx, config.PluginName)
	for _, m := range machines {
		p.roll.Clients = append(p.roll.Clients, inquiry.Expected{Name: m.Name, Client: m.ID})
	}
	return err
}

// ExpectMembers limits the nodes that have to answer to those that the features know. It is for a command
// that concerns no others, and comes before its first question.
func (p *Program) ExpectMembers(ctx context.Context) error {
	client, err := p.Client()
	if err != nil {
		return err
	}
	p.roll = &inquiry.Roll{}
	for _, keeper := range Implementing[RecordKeeper](p) {
		records, err := keeper.Records(ctx, client)
		if err != nil {
			return err
		}
		p.ExpectRecords(keeper, records)
	}
	return nil
}

// ExpectRecords is ExpectMembers for some of one feature's nodes. It adds to those of an earlier call, and needs a Client.
func (p *Program) ExpectRecords(keeper RecordKeeper, records []string) {
	p.roll = cmp.Or(p.roll, &inquiry.Roll{})
	for _, path := range records {
		identify := func(ctx context.Context) (*inquiry.Expected, error) { return keeper.Identify(ctx, p.client, path) }
		p.roll.Records = append(p.roll.Records, inquiry.Record{Path: path, Identify: identify})
	}
}

// Implementing returns the features that have an optional interface.
func Implementing[T any](p *Program) (found []T) {
	for _, feature := range p.Features {
		if t, ok := feature.(T); ok {
			found = append(found, t)
		}
	}
	return found
}
