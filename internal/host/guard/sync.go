package guard

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/linux/sysctl"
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

// Possible reports whether the kernel has the modules for any guard. If not, no repair could help.
func Possible() bool {
	return !slices.ContainsFunc(sysctl.GuardModules(), func(m sysctl.Module) bool { return m.State() == sysctl.Missing })
}

// Link is the programs that one link should have.
type Link struct {
	Name            string
	Ingress, Egress tc.Program
	Shaper          model.Shaper
}

// Attach is the model.Syncer that puts a guard on links. It passes over those that do not exist, and
// those that carry no Ethernet frames.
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
	if link == nil || link.MAC == "" {
		return false, err
	}
	have, err := tc.Read(link.Index)
	filters := tc.Filters{Purpose: a.Purpose, Ingress: want.Ingress, Egress: want.Egress}
	switch {
	case err != nil:
		return false, err
	case have.Holds(filters):
		return false, have.CheckFirst(a.Purpose)
	case dryRun:
		return true, nil
	}
	err = have.Write(filters, placementOn(link, have, want.Shaper))
	if errors.Is(err, tc.ErrNeedsQdisc) {
		return false, nil // It follows once the shaper has run: see AwaitShaper.
	}
	if err != nil || !have.UsesQdisc() {
		return err == nil, err
	}
	have, err = tc.Read(link.Index)
	return true, errors.Join(err, have.CheckFirst(a.Purpose))
}

// placementOn spares an ADD the wait for tcx where it can. A link gets no qdisc if that would cost it
// packets, or take the place that another program is likely to want.
func placementOn(link *model.Link, have tc.Link, shaper model.Shaper) tc.Placement {
	shaperIsToCome := ledger.Now() < shaper.DueBy && !have.UsesQdisc()
	switch {
	case shaperIsToCome:
		return tc.WithoutQdisc
	case link.Kind == "veth" && !shaper.Possible && isQuiet(link):
		return tc.Quickest
	}
	return tc.Gentlest
}

// isQuiet reports whether a link has sent little more than a new one does to announce itself.
func isQuiet(link *model.Link) bool {
	const fewPackets = 32
	traffic, _ := rtnl.Host.Traffic(link.Index)
	return traffic != nil && traffic.SentPackets < fewPackets
}

func (k Kind) fail(report *model.Report, link string, err error) {
	if err != nil {
		report.Fail(model.Failure{Area: k.Area, Link: link}, fmt.Errorf("%s on %s: %w", k.Name, link, err))
	}
}

// Among returns those of the links that have the guard.
func (k Kind) Among(links []model.Link) (guarded []model.Link, err error) {
	for _, link := range links {
		have, err := tc.Read(link.Index)
		if err != nil {
			return nil, fmt.Errorf("look for %s on %s: %w", k.Name, link.Name, err)
		}
		if have.Has(k.Purpose) {
			guarded = append(guarded, link)
		}
	}
	return guarded, nil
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
		d.fail(&report, link.Name, d.takeOff(link))
	}
	return report
}

func (d Detach) takeOff(link model.Link) error {
	have, err := tc.Read(link.Index)
	if err != nil {
		return err
	}
	leadsToContainer := link.Kind == "veth" && link.ParentNS != model.NoNSID
	if leadsToContainer {
		return have.Disable(d.Purpose) // The rest goes with the container.
	}
	return have.Remove(d.Purpose)
}
