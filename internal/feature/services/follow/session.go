package follow

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"nomad-bridge-cni/internal/feature/services/catalog"
	"nomad-bridge-cni/internal/nomad"
)

const (
	// readers is how many services are read at once.
	readers = 4
	// mostStreams keeps the agent well below the 100 connections that Nomad allows one address.
	mostStreams = 32
)

// session is one set of streams, with the lists that were made after they had opened. A stream cannot be resumed,
// because the servers would skip in silence whatever they no longer have.
type session struct {
	client *nomad.Client
	// end stops the workers, which each call it when they fail.
	end     context.CancelCauseFunc
	workers sync.WaitGroup
	batches chan batch
	reads   chan read
	toRead  *queue

	// visible are the namespaces that the token can see, at namespacesIndex. It cannot read the jobs of those in refused.
	visible, refused []string
	namespacesIndex  uint64
	// refusesAll means that the servers have refused one stream for all namespaces. So the token cannot read one of
	// them, which need not be visible.
	refusesAll bool
	lists      map[string]list

	mu sync.Mutex
	// reached has the index of the last events that have been taken from each stream, by the stream's namespace.
	reached map[string]uint64
}

type batch struct {
	stream string
	events []nomad.ServiceEvent
}

type read struct {
	name  catalog.Name
	all   []nomad.Registration
	index uint64
}

// work runs a function in the background. Its error ends the session.
func (s *session) work(f func() error) {
	s.workers.Go(func() {
		if err := f(); err != nil {
			s.end(err)
		}
	})
}

// open opens the streams, and then lists each namespace.
func (s *session) open(ctx context.Context, inStep map[string]uint64) (err error) {
	brief, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	s.visible, s.namespacesIndex, err = s.client.AwaitNamespaces(brief, 0)
	if err != nil {
		return err
	}
	err = s.openStream(ctx, nomad.AllNamespaces)
	s.refusesAll = nomad.Refused(err) || errors.Is(err, nomad.ErrNoStream)
	if err != nil && !s.refusesAll {
		return err
	}

	s.lists = map[string]list{}
	for _, namespace := range s.visible {
		l, err := s.openNamespace(ctx, namespace)
		if nomad.Refused(err) {
			s.refused = append(s.refused, namespace)
			continue
		} else if err != nil {
			return err
		}
		l.unchanged = l.index == inStep[namespace]
		s.lists[namespace] = l
	}
	// A token that can read nothing has probably been mixed up. That must not take every service away.
	if len(s.lists) == 0 {
		return errNoNamespace
	}
	return nil
}

var errNoNamespace = errors.New("the token can read the jobs of no namespace")

func (s *session) openNamespace(ctx context.Context, namespace string) (l list, err error) {
	brief, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if s.refusesAll {
		// The servers refuse a stream by sending nothing, but refuse a read with an error. So a read tests the token first.
		if _, err := s.client.RegistryIndex(brief, namespace); err != nil {
			return l, err
		}
		if len(s.lists) == mostStreams {
			return l, fmt.Errorf("a token that cannot read the jobs of every namespace may read those of at most %d", mostStreams)
		}
		if err := s.openStream(ctx, namespace); err != nil {
			return l, err
		}
	}
	l.names, l.index, err = s.client.ServiceNames(brief, namespace)
	return l, err
}

func (s *session) openStream(ctx context.Context, namespace string) error {
	stream, err := s.client.StreamServices(ctx, namespace)
	if err != nil {
		return err
	}
	s.work(func() error {
		defer stream.Close()
		for {
			events, err := stream.Next()
			if err != nil {
				return err
			}
			select {
			case s.batches <- batch{stream: namespace, events: events}:
			case <-ctx.Done():
				return nil
			}
		}
	})
	return nil
}

func (s *session) startReaders(ctx context.Context, names []catalog.Name) {
	s.toRead = newQueue(names)
	for range readers {
		s.work(func() error {
			for name, ok := s.toRead.next(); ok; name, ok = s.toRead.next() {
				found, err := s.read(ctx, name)
				if err != nil {
					return err
				}
				select {
				case s.reads <- found:
				case <-ctx.Done():
					return nil
				}
			}
			return nil
		})
	}
}

// read asks any server, and then the leader if that server is behind the list.
func (s *session) read(ctx context.Context, name catalog.Name) (found read, err error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	found.name = name
	found.all, found.index, err = s.client.AnyServer().Service(ctx, name.Namespace, name.Service)
	if err == nil && found.index < s.lists[name.Namespace].index {
		found.all, found.index, err = s.client.Service(ctx, name.Namespace, name.Service)
	}
	return found, err
}

// takeNext waits for a read or for events, or until ctx ends.
func (s *session) takeNext(ctx context.Context, m *merger) {
	select {
	case found := <-s.reads:
		m.takeRead(found.name, found.all, found.index)
	case b := <-s.batches:
		m.takeEvents(b.events)
		for _, e := range b.events {
			s.toRead.hasten(nameOf(e.Registration))
		}
		s.mu.Lock()
		s.reached[b.stream] = b.events[0].Index
		s.mu.Unlock()
	case <-ctx.Done():
	}
}

// inStep returns, for each namespace, the index up to which everything has been taken in.
func (s *session) inStep() map[string]uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	indexes := map[string]uint64{}
	for namespace, l := range s.lists {
		indexes[namespace] = max(l.index, s.reached[namespace], s.reached[nomad.AllNamespaces])
	}
	return indexes
}
