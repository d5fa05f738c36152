package guard

import (
	"context"
	"fmt"

	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/linux/tc"
	"nomad-bridge-cni/internal/model"
)

// Kind is one of the guards that a link can have.
type Kind struct {
	// Purpose is stored in the kernel, so no release may change it. Features take numbers from 16 on.
	Purpose tc.Purpose
	// Name is for messages, such as "the tc guard of 127.0.0.0/8".
	Name string
	// Area is where a failure is filed.
	Area model.Area
}

// Link is the programs that one link should have.
type Link struct {
	Name            string
	Ingress, Egress tc.Program
}

// Attach is the model.Syncer that puts a guard on links. It passes over those that do not exist.
type Attach struct {
	Kind
	Links []Link
}

// Diff implements model.Syncer.
func (a Attach) Diff(context.Context) model.Report { return a.sync(true) }

// Apply implements model.Syncer.
func (a Attach) Apply(context.Context) model.Report { return a.sync(false) }

func (a Attach) sync(dryRun bool) (report model.Report) {
	for _, want := range a.Links {
		differs, err := a.syncLink(want, dryRun)
		if differs {
			report.Note(model.Missing, a.Name+" on "+want.Name)
		}
		a.fail(&report, want.Name, err)
	}
	return report
}

func (a Attach) syncLink(want Link, dryRun bool) (differs bool, err error) {
	link, err := rtnl.Host.LinkNamed(want.Name)
	if link == nil {
		return false, err
	}
	have, err := tc.Read(link.Index)
	filters := tc.Filters{Purpose: a.Purpose, Ingress: want.Ingress, Egress: want.Egress}
	if err != nil || have.Holds(filters) {
		return false, err
	}
	if dryRun {
		return true, nil
	}
	return true, have.Write(filters)
}

func (k Kind) fail(report *model.Report, link string, err error) {
	if err != nil {
		report.Fail(model.Failure{Area: k.Area, Link: link}, fmt.Errorf("%s on %s: %w", k.Name, link, err))
	}
}

// Carriers returns the links that have the guard.
func (k Kind) Carriers() (links []model.Link, err error) {
	indexes, err := tc.With(k.Purpose)
	if err != nil {
		return nil, fmt.Errorf("look for %s: %w", k.Name, err)
	}
	for _, index := range indexes {
		link, err := rtnl.Host.LinkAt(index)
		if err != nil {
			return nil, err
		}
		if link != nil {
			links = append(links, *link)
		}
	}
	return links, nil
}

// Detach is the model.Syncer that takes a guard off links that have it.
type Detach struct {
	Kind
	Links []model.Link
}

// Diff implements model.Syncer.
func (d Detach) Diff(context.Context) (report model.Report) {
	for _, link := range d.Links {
		report.Note(model.Stale, d.Name+" on "+link.Name)
	}
	return report
}

// Apply implements model.Syncer.
func (d Detach) Apply(ctx context.Context) model.Report {
	report := d.Diff(ctx)
	for _, link := range d.Links {
		have, err := tc.Read(link.Index)
		if err == nil {
			err = have.Write(tc.Filters{Purpose: d.Purpose})
		}
		d.fail(&report, link.Name, err)
	}
	return report
}
