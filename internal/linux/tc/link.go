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

// ErrUnsupported says that the kernel cannot have such filters.
var ErrUnsupported = errors.New("the kernel lacks tc's clsact qdisc or its bpf classifier (the modules sch_ingress and cls_bpf)")

// Link is the filters of one of the host's links, ours and other programs', as they were read.
type Link struct {
	index   int
	filters []filter
}

// Read reads the filters of the link with an index. A link that is gone has none.
func Read(index int) (Link, error) {
	l := Link{index: index}
	for _, d := range []direction{ingress, egress} {
		found, err := listFilters(index, d)
		if err != nil {
			return l, fmt.Errorf("read tc filters: %w", err)
		}
		l.filters = append(l.filters, found...)
	}
	return l, nil
}

// With returns the indexes of the links that have a filter for a purpose.
func With(purpose Purpose) (indexes []int, err error) {
	qdiscs, err := listQdiscs()
	if err != nil {
		return nil, err
	}
	for index := range qdiscs {
		l, err := Read(index)
		if err != nil {
			return nil, err
		}
		if l.Has(purpose) {
			indexes = append(indexes, index)
		}
	}
	slices.Sort(indexes)
	return indexes, nil
}

// Has reports whether the link has any filter for a purpose.
func (l Link) Has(purpose Purpose) bool {
	return l.find(purpose, ingress) != nil || l.find(purpose, egress) != nil
}

// Holds reports whether the link has exactly these filters for their purpose.
func (l Link) Holds(want Filters) bool {
	return l.holds(want.Purpose, ingress, want.Ingress) && l.holds(want.Purpose, egress, want.Egress)
}

func (l Link) holds(purpose Purpose, d direction, want Program) bool {
	have := l.find(purpose, d)
	if have == nil {
		return want == ""
	}
	return want != "" && have.program == want
}

func (l Link) find(purpose Purpose, d direction) *filter {
	at := slices.IndexFunc(l.filters, func(f filter) bool { return f.direction == d && f.isFor(purpose) })
	if at < 0 {
		return nil
	}
	return &l.filters[at]
}

// Write gives the link exactly these filters for their purpose. A program is replaced in one step.
// It is no error if the link is gone.
func (l Link) Write(want Filters) error {
	err := l.write(want)
	if errors.Is(err, unix.ENODEV) {
		return nil
	}
	return err
}

func (l Link) write(want Filters) error {
	ownsQdisc := slices.ContainsFunc(l.filters, filter.ownsQdisc)
	if want.Ingress == "" && want.Egress == "" {
		return l.remove(want.Purpose, ownsQdisc)
	}
	added, err := addClsact(l.index)
	if err != nil {
		return err
	}
	if !added {
		l, err = l.shareQdisc(want)
		if err != nil {
			return err
		}
	}
	ownsQdisc = ownsQdisc || added
	err = errors.Join(l.put(want.Purpose, egress, want.Egress, ownsQdisc), l.put(want.Purpose, ingress, want.Ingress, ownsQdisc))
	if added && errors.Is(err, ErrUnsupported) {
		return errors.Join(ErrUnsupported, deleteQdisc(l.index))
	}
	return err
}

// shareQdisc readies the qdisc that a link has already, and returns the link as it is afterwards.
func (l Link) shareQdisc(want Filters) (Link, error) {
	qdiscs, err := listQdiscs()
	if err != nil || qdiscs[l.index] != ingressOnly {
		return l, err
	}
	redirect, err := soleRedirect(l.index)
	switch {
	case err != nil:
		return l, err
	case redirect != nil:
		if err := moveToClsact(l.index, redirect); err != nil {
			return l, err
		}
		return Read(l.index)
	case want.Egress != "":
		return l, errors.New("another program's ingress qdisc leaves no room for a filter on what the link sends; have it use clsact")
	}
	return l, nil
}

// put adds, replaces or deletes one filter.
func (l Link) put(purpose Purpose, d direction, program Program, ownsQdisc bool) error {
	have := l.find(purpose, d)
	switch {
	case l.holds(purpose, d, program):
		return nil
	case program == "":
		return have.delete(l.index)
	case have != nil:
		have.program = program
		return have.write(l.index)
	}
	f := filter{direction: d, priority: l.firstPriority(d), handle: handleOf(purpose, d, ownsQdisc), program: program}
	return f.write(l.index)
}

// firstPriority returns the earliest place in a direction that a filter of ours can take. Filters
// share a priority only with those of the same classifier and protocol.
func (l Link) firstPriority(d direction) uint16 {
	priority := uint16(1)
	taken := func(f filter) bool { return f.direction == d && f.priority == priority && !f.likeOurs }
	for slices.ContainsFunc(l.filters, taken) {
		priority++
	}
	return priority
}

// remove deletes the filters for a purpose, and a qdisc of ours that has no others.
func (l Link) remove(purpose Purpose, ownsQdisc bool) error {
	hasOthers := slices.ContainsFunc(l.filters, func(f filter) bool { return !f.isFor(purpose) })
	if ownsQdisc && !hasOthers {
		return deleteQdisc(l.index)
	}
	return errors.Join(l.put(purpose, ingress, "", false), l.put(purpose, egress, "", false))
}
