package nomad

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"strconv"
	"time"

	"github.com/hashicorp/nomad/api"
)

// AllNamespaces stands for those that exist at the time of a request.
const AllNamespaces = api.AllNamespacesNamespace

// The servers send a heartbeat as soon as they have accepted a stream, and then every 30 seconds.
const (
	firstSilence   = 2 * time.Second
	longestSilence = 45 * time.Second
)

// ErrNoStream is wrapped by the error for a stream that has not begun. The servers may have refused it, or failed.
var ErrNoStream = errors.New("the stream of events has not begun")

// ServiceEvent is one change of the registry.
type ServiceEvent struct {
	Registration
	Removed bool
	// Index is the registry's after the change.
	Index uint64
}

// ServiceStream brings the changes of the registry. It may start with some that are older than itself.
type ServiceStream struct {
	client  *Client
	body    io.ReadCloser
	decoder *json.Decoder
	// silence ends the request when it fires.
	silence *time.Timer
	cancel  context.CancelFunc
}

// StreamServices opens a stream that lasts until ctx ends or Close. It misses nothing that happens after it
// has returned. Recent servers refuse AllNamespaces unless the token may read each of them.
func (c *Client) StreamServices(ctx context.Context, namespace string) (*ServiceStream, error) {
	ctx, cancel := context.WithCancel(ctx)
	s := &ServiceStream{client: c, silence: time.AfterFunc(longestSilence, cancel), cancel: cancel}
	options := c.queryIn(ctx, namespace)
	// A stream starts at the nearest index that the server has kept, so this one skips the past.
	options.Params = map[string]string{"topic": string(api.TopicService), "index": strconv.Itoa(math.MaxInt)}
	err := c.do(ctx, "follow the services of namespace "+namespace, "read-job", func() (err error) {
		s.body, err = c.api.Raw().Response("/v1/event/stream", options)
		return err
	})
	if err != nil {
		s.silence.Stop()
		cancel()
		return nil, err
	}
	s.decoder = json.NewDecoder(s.body)
	// Recent servers report success before they have looked at the token, and refuse it by sending nothing.
	s.silence.Reset(firstSilence)
	var heartbeat struct{}
	if err := s.decoder.Decode(&heartbeat); err != nil {
		s.Close()
		return nil, fmt.Errorf("%w through %s, to follow the services of namespace %s: %w", ErrUnreachable, c.address, namespace, ErrNoStream)
	}
	return s, nil
}

// Next waits for the events of the next index. After an error the stream is of no further use.
func (s *ServiceStream) Next() (events []ServiceEvent, err error) {
	for len(events) == 0 {
		var batch struct {
			Index  uint64
			Events []struct {
				Type    string
				Payload struct{ Service Registration }
			}
		}
		s.silence.Reset(longestSilence)
		err := s.decoder.Decode(&batch)
		s.silence.Stop()
		if err != nil {
			return nil, fmt.Errorf("%w through %s: the stream of events has ended: %s", ErrUnreachable, s.client.address, s.client.quote(err))
		}
		for _, event := range batch.Events {
			// A removal has the type of whatever has caused it, such as "PlanResult" for a lost node.
			removed := event.Type != "ServiceRegistration"
			events = append(events, ServiceEvent{Registration: event.Payload.Service, Removed: removed, Index: batch.Index})
		}
	}
	return events, nil
}

// Close ends the stream. It must not be called during Next.
func (s *ServiceStream) Close() {
	s.silence.Stop()
	s.cancel()
	_ = s.body.Close() // Nothing was written.
}
