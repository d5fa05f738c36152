package agent

import (
	"context"
	"sync"
	"time"

	"nomad-bridge-cni/internal/app/metrics"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/model/metric"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// survey keeps the metrics of `list --prometheus` between scrapes, since they take a
// comparison of the whole host.
type survey struct {
	*agent
	mu   sync.Mutex
	pace effort
	last []*metric.Family
	err  error
}

func (s *survey) families() ([]*metric.Family, error) {
	const limit = 8 * time.Second // within Prometheus's default for a scrape
	s.mu.Lock()
	defer s.mu.Unlock()
	if activity := s.activity(); s.pace.due(activity) || s.err != nil {
		s.pace = measure(activity, func() {
			s.work(context.Background(), "scrape", limit, func(ctx context.Context, h *reconcile.Host) {
				var files []*conflist.File
				if files, s.err = conflist.Load(s.locator.current().ConflistDirs); s.err == nil {
					s.last, s.err = metrics.Host(ctx, h, files, s.Checkers)
				}
			})
		})
	}
	return s.last, s.err
}
