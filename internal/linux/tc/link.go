package tc

import (
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"
)

// Purpose tells the filters of one caller from those of another, on the same link.
type Purpose uint8

// Filters are what a link has for one purpose. With no programs, they stand for none.
type Filters struct {
	Purpose Purpose
	// Ingress sees what the link receives, before netfilter does. Egress sees what it sends, afterwards.
	Ingress, Egress Program
}

// Placement says where new filters should go.
type Placement int

const (
	// Quickest is for a link that carries no traffic yet. It takes clsact, unless the link has a qdisc already.
	Quickest Placement = iota
	// Gentlest takes tcx if it can.
	Gentlest
	// WithoutQdisc takes tcx, or fails with ErrNeedsQdisc.
	WithoutQdisc
)

var (
	// ErrUnsupported says that the kernel cannot have such filters.
	ErrUnsupported = errors.New("the kernel lacks tc's clsact qdisc or its bpf classifier (the modules sch_ingress and cls_bpf)")
	// ErrNeedsQdisc says that the kernel can have them only on a qdisc.
	ErrNeedsQdisc = errors.New("the filters need a qdisc")
)

// Link is the filters of one of the host's links, ours and other programs', as they were read.
type Link struct {
	index int
	// filters are on its qdisc, and programs on its tcx hooks.
	filters  []filter
	programs []attached
	hasTCX   bool
}

// Read reads the filters of the link with an index. A link that is gone has none.
func Read(index int) (Link, error) {
	l := Link{index: index}
	for _, d := range []direction{ingress, egress} {
		filters, err := listFilters(index, d)
		if err != nil {
			return l, fmt.Errorf("read tc filters: %w", err)
		}
		programs, err := listAttached(index, d)
		if err != nil && !errors.Is(err, errNoTCX) {
			return l, fmt.Errorf("read tcx programs: %w", err)
		}
		l.hasTCX = err == nil
		l.filters = append(l.filters, filters...)
		l.programs = append(l.programs, programs...)
	}
	return l, nil
}

// Has reports whether the link has any filter for a purpose.
func (l Link) Has(purpose Purpose) bool { return !l.Holds(Filters{Purpose: purpose}) }

func (l Link) onTCX(purpose Purpose) bool {
	return slices.ContainsFunc(l.programs, func(a attached) bool { return a.isFor(purpose) })
}

// UsesQdisc reports whether any program has a filter on the link's qdisc.
func (l Link) UsesQdisc() bool { return len(l.filters) > 0 }

// CanUseTCX reports whether the link could have filters without a qdisc.
func (l Link) CanUseTCX() bool { return l.hasTCX }

// Holds reports whether the link has exactly these filters for their purpose.
func (l Link) Holds(want Filters) bool {
	return l.holds(want.Purpose, ingress, want.Ingress) && l.holds(want.Purpose, egress, want.Egress)
}

func (l Link) holds(purpose Purpose, d direction, want Program) bool {
	if have := l.findAttached(purpose, d); have != nil {
		return have.name == nameOf(purpose, want)
	}
	if have := l.find(purpose, d); have != nil {
		return want != "" && have.program == want
	}
	return want == ""
}

func (l Link) findAttached(purpose Purpose, d direction) *attached {
	at := slices.IndexFunc(l.programs, func(a attached) bool { return a.direction == d && a.isFor(purpose) })
	if at < 0 {
		return nil
	}
	return &l.programs[at]
}

// Write gives the link these filters. Those that it has for their purpose are replaced where they are,
// each in one step. It is no error if the link is gone.
func (l Link) Write(want Filters, placement Placement) error {
	return unlessGone(l.write(want, placement))
}

func (l Link) write(want Filters, placement Placement) error {
	if l.onTCX(want.Purpose) {
		return l.writeToTCX(want)
	}
	if slices.ContainsFunc(l.filters, filter.ours) {
		return l.writeToQdisc(want)
	}
	if placement == Quickest {
		if added, _ := addClsact(l.index); added { // Otherwise tcx may still do, and if not the error comes again.
			return l.putBoth(want, true)
		}
	}
	err := l.writeToTCX(want)
	switch {
	case !errors.Is(err, errNoTCX):
		return err
	case placement == WithoutQdisc:
		return ErrNeedsQdisc
	}
	return l.writeToQdisc(want)
}

func (l Link) writeToTCX(want Filters) error {
	if !l.hasTCX {
		return errNoTCX
	}
	return errors.Join(l.attach(want.Purpose, egress, want.Egress), l.attach(want.Purpose, ingress, want.Ingress))
}

// attach adds or replaces one program.
func (l Link) attach(purpose Purpose, d direction, program Program) error {
	have := l.findAttached(purpose, d)
	if l.holds(purpose, d, program) {
		return nil
	}
	return attach(l.index, d, purpose, program, have)
}

// Disable ends the filters for a purpose, quickly and without losing a packet. It leaves their qdisc,
// or on tcx a program that passes everything, so it is for a link that will be deleted.
func (l Link) Disable(purpose Purpose) (err error) {
	for _, d := range []direction{ingress, egress} {
		err = errors.Join(err, l.put(purpose, d, "", false))
		if l.onTCX(purpose) {
			err = errors.Join(err, l.attach(purpose, d, ""))
		}
	}
	return unlessGone(err)
}

// Remove deletes the filters for a purpose, and a qdisc of ours that has no others.
func (l Link) Remove(purpose Purpose) (err error) {
	hasOthers := slices.ContainsFunc(l.filters, func(f filter) bool { return !f.isFor(purpose) })
	if !hasOthers && slices.ContainsFunc(l.filters, filter.ownsQdisc) {
		return unlessGone(deleteQdisc(l.index))
	}
	for _, d := range []direction{ingress, egress} {
		if have := l.findAttached(purpose, d); have != nil {
			err = errors.Join(err, have.detach(l.index))
		}
		err = errors.Join(err, l.put(purpose, d, "", false))
	}
	return unlessGone(err)
}

func unlessGone(err error) error {
	if errors.Is(err, unix.ENODEV) {
		return nil
	}
	return err
}
