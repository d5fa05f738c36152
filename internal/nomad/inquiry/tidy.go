package inquiry

import (
	"context"
	"errors"
	"time"

	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/nomad"
)

// answerLife is how long an answer stays after its question.
const answerLife = time.Minute

// withdraw removes this node's answer. The tokens that were made for release 1.1.0 may not destroy a
// variable, and so can only empty it.
func (s Server) withdraw(ctx context.Context, path string, index uint64) error {
	return s.request(ctx, func(ctx context.Context, client *nomad.Client) error {
		err := client.Delete(ctx, path, index)
		if _, refused := errors.AsType[nomad.ConfigError](err); refused {
			_, err = client.Put(ctx, path, itemsOf(0, ""))
		}
		return err
	})
}

// removeLeftovers removes the answers of agents that have ended before they could: those that are there
// now, and are still the same when their time is long over.
func (s Server) removeLeftovers(ctx context.Context) {
	list := func() (indexes map[string]uint64) {
		_ = s.request(ctx, func(ctx context.Context, client *nomad.Client) (err error) { // The next agent to start tries again.
			indexes, err = client.AnyServer().List(ctx, answersDir)
			return err
		})
		return indexes
	}
	before := list()
	if len(before) == 0 || !pace.Sleep(ctx, 2*answerLife) {
		return
	}
	for path, index := range list() {
		if before[path] != index {
			continue
		}
		err := s.request(ctx, func(ctx context.Context, client *nomad.Client) error { return client.Delete(ctx, path, index) })
		if err != nil {
			return
		}
	}
}
