package agent

import (
	"context"
	"sync"
	"time"

	"nomad-bridge-cni/internal/core/metrics"
	"nomad-bridge-cni/internal/core/reconcile"
)

// hostMetrics keeps the metrics of `list --prometheus` between scrapes, since they take a
// comparison of the whole host.
type hostMetrics struct {
	*agent
	mu     sync.Mutex
	budget budget
	last   []*metrics.Family
	err    error
}

func (m *hostMetrics) families() ([]*metrics.Family, error) {
	const limit = 8 * time.Second // within Prometheus's default for a scrape
	m.mu.Lock()
	defer m.mu.Unlock()
	activity := m.activity()
	if m.budget.Due(activity) || m.err != nil {
		m.budget.Spend(activity, func() { m.work(context.Background(), "scrape", limit, m.measure) })
	}
	return m.last, m.err
}

func (m *hostMetrics) measure(ctx context.Context, h *reconcile.Host) {
	files, err := m.locator.current().Conflists()
	if err != nil {
		m.err = err
		return
	}
	m.last, m.err = metrics.Host(ctx, h, files)
}
