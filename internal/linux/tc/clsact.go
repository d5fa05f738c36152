package tc

import (
	"errors"
	"fmt"
	"slices"
)

func (l Link) find(purpose Purpose, d direction) *filter {
	at := slices.IndexFunc(l.filters, func(f filter) bool { return f.direction == d && f.isFor(purpose) })
	if at < 0 {
		return nil
	}
	return &l.filters[at]
}

// writeToQdisc puts the filters on the link's qdisc, which it adds if need be.
func (l Link) writeToQdisc(want Filters) error {
	added, err := addClsact(l.index)
	if err == nil && !added {
		l, err = l.shareQdisc(want)
	}
	if err != nil {
		return err
	}
	return l.putBoth(want, added)
}

// putBoth puts the filters on a qdisc that can take them. added says that it is ours, and new.
func (l Link) putBoth(want Filters, added bool) error {
	ownsQdisc := added || slices.ContainsFunc(l.filters, filter.ownsQdisc)
	err := l.put(want.Purpose, egress, want.Egress, ownsQdisc)
	if err == nil {
		err = l.put(want.Purpose, ingress, want.Ingress, ownsQdisc)
	}
	if added && errors.Is(err, ErrUnsupported) {
		return errors.Join(err, deleteQdisc(l.index))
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
	case have == nil && program == "", have != nil && have.program == program && program != "":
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

// CheckFirst fails if another program's filter has an earlier priority than one for this purpose. That
// filter can accept or redirect a frame, which ours then never sees.
func (l Link) CheckFirst(purpose Purpose) error {
	for _, d := range []direction{ingress, egress} {
		own := l.find(purpose, d)
		if own == nil {
			continue
		}
		comesEarlier := func(f filter) bool { return f.direction == d && !f.ours() && f.priority < own.priority }
		if slices.ContainsFunc(l.filters, comesEarlier) {
			return fmt.Errorf("another program's tc filter comes first, and can let frames past; give it a priority above %d", own.priority)
		}
	}
	return nil
}
