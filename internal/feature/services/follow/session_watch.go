package follow

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/nomad"
)

// lookPeriod is how often the agent makes sure that its streams miss nothing.
const lookPeriod = 10 * time.Second

// errOutdated ends a session whose streams no longer tell of everything. It is no fault.
var errOutdated = errors.New("the streams are outdated")

// startWatch ends the session once its streams miss something, and at the latest at a time.
func (s *session) startWatch(ctx context.Context, until time.Time) {
	s.work(func() error { return s.watchNamespaces(ctx) })
	s.work(func() error { return s.watchProgress(ctx, until) })
}

// watchNamespaces returns when there are others. A stream has only those that existed when it was opened.
func (s *session) watchNamespaces(ctx context.Context) error {
	client := s.client.AnyServer()
	client.Wait = lookPeriod // A change of the token's rights does not end the wait.
	for index := s.namespacesIndex; ; {
		visible, latest, err := client.AwaitNamespaces(ctx, index)
		if err != nil {
			return err
		}
		if !slices.Equal(visible, s.visible) {
			return fmt.Errorf("%w: the namespaces have changed", errOutdated)
		}
		index = latest
		pace.Sleep(ctx, leastSession)
	}
}

// watchProgress returns when the leader is gone, or has changes that the stream does not bring. A server that is
// cut off from the others keeps its streams open.
func (s *session) watchProgress(ctx context.Context, until time.Time) error {
	readable := slices.Min(slices.Collect(maps.Keys(s.lists)))
	var due uint64
	for pace.Sleep(ctx, lookPeriod) && time.Now().Before(until) {
		if s.inStep()[readable] < due {
			return fmt.Errorf("%w: no event has come for index %d", errOutdated, due)
		}
		brief, cancel := context.WithTimeout(ctx, patience)
		index, err := s.client.RegistryIndex(brief, readable)
		if err == nil {
			err = s.checkRefusals(brief)
		}
		cancel()
		if err != nil {
			return err
		}
		// The index also counts the changes in namespaces that are not followed.
		if !s.refusesAll {
			due = index
		}
	}
	return errOutdated
}

// checkRefusals fails if the token has been given a right that it lacked.
func (s *session) checkRefusals(ctx context.Context) error {
	granted := fmt.Errorf("%w: the token has new rights", errOutdated)
	for _, namespace := range s.refused {
		if _, err := s.client.AnyServer().RegistryIndex(ctx, namespace); err == nil {
			return granted
		}
	}
	// Nothing else shows that the last namespace which the token could not see has been deleted.
	if s.refusesAll && len(s.refused) == 0 {
		if stream, err := s.client.StreamServices(ctx, nomad.AllNamespaces); err == nil {
			stream.Close()
			return granted
		}
	}
	return nil
}
