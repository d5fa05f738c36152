package follow

import (
	"slices"

	"nomad-bridge-cni/internal/feature/services/catalog"
	"nomad-bridge-cni/internal/nomad"
)

// merger puts lists, reads and events in the order of their indexes. Reading 10,000 services takes seconds, and
// events do not wait for that. It lasts as long as the streams that were opened before its lists were made.
type merger struct {
	known *instances
	// listedAt has the index of each namespace's list. readAt has that of each service's read, if that is later.
	listedAt map[string]uint64
	readAt   map[catalog.Name]uint64
	// unread has the services whose reads are still to come, each with the events that those may lack.
	unread map[catalog.Name][]nomad.ServiceEvent
}

// list is the services of one namespace.
type list struct {
	names []string
	index uint64
	// unchanged means that the known registrations are those of this index.
	unchanged bool
}

// newMerger drops the services that no list has, and returns those that must be read.
func newMerger(known *instances, lists map[string]list) (m *merger, toRead []catalog.Name) {
	m = &merger{
		known: known, listedAt: map[string]uint64{}, readAt: map[catalog.Name]uint64{}, unread: map[catalog.Name][]nomad.ServiceEvent{},
	}
	for namespace, l := range lists {
		m.listedAt[namespace] = l.index
		if l.unchanged {
			continue
		}
		for _, service := range l.names {
			name := catalog.Name{Namespace: namespace, Service: service}
			m.unread[name] = nil
			toRead = append(toRead, name)
		}
	}
	for _, name := range known.names() {
		if _, listed := m.unread[name]; !listed && !lists[name.Namespace].unchanged {
			known.register(name, nil)
		}
	}
	m.noteProgress()
	return m, toRead
}

// isComplete reports whether every service has been read.
func (m *merger) isComplete() bool { return len(m.unread) == 0 }

func (m *merger) noteProgress() {
	if m.isComplete() {
		m.known.setListed()
	}
}

// takeRead takes a service as it was at an index, which is at least that of its list.
func (m *merger) takeRead(name catalog.Name, all []nomad.Registration, index uint64) {
	if events := m.unread[name]; len(events) > 0 {
		later := slices.DeleteFunc(events, func(e nomad.ServiceEvent) bool { return e.Index <= index })
		m.known.register(name, applied(all, later))
	} else {
		m.known.registerListed(name, all)
	}
	if index > m.listedAt[name.Namespace] {
		m.readAt[name] = index
	}
	delete(m.unread, name)
	m.noteProgress()
}

// takeEvents takes the next events of a stream.
func (m *merger) takeEvents(events []nomad.ServiceEvent) {
	news := map[catalog.Name][]nomad.ServiceEvent{}
	for _, e := range events {
		name := nameOf(e.Registration)
		// Old servers also send the events of namespaces that the token may not read.
		listedAt, followed := m.listedAt[e.Namespace]
		if followed && e.Index > max(listedAt, m.readAt[name]) {
			news[name] = append(news[name], e)
		}
	}
	for name, events := range news {
		before := m.known.registered(name)
		if earlier, unread := m.unread[name]; unread {
			m.unread[name] = append(earlier, events...)
			if len(before) == 0 {
				continue // A part of its instances must not replace what the keeper has from an earlier process.
			}
		}
		m.known.register(name, applied(before, events))
	}
}

// applied returns a service's registrations after some events. It reuses the slice.
func applied(all []nomad.Registration, events []nomad.ServiceEvent) []nomad.Registration {
	for _, e := range events {
		all = slices.DeleteFunc(all, func(r nomad.Registration) bool { return r.ID == e.ID })
		if !e.Removed {
			all = append(all, e.Registration)
		}
	}
	return all
}
