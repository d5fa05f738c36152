package resolver

import (
	"context"
	"sync/atomic"

	"github.com/miekg/dns"

	"nomad-bridge-cni/internal/core/metrics"
	"nomad-bridge-cni/internal/feature/services"
)

// outcome is what became of a query.
type outcome int

const (
	service outcome = iota
	noSuchService
	forwarded
	forbidden

	// The rest are failures.

	servicesUnknown
	unanswered
	upstreamError
	notOpened
	overLimit
	malformed
	unsupported
	stranger

	outcomes
)

// labels are the outcomes as the metrics name them.
var labels = [outcomes]string{
	service: "service", noSuchService: "no_such_service", forwarded: "forwarded", forbidden: "forbidden",
	servicesUnknown: "services_unknown", unanswered: "no_upstream", upstreamError: "upstream_error", notOpened: "not_opened",
	overLimit: "over_limit", malformed: "malformed", unsupported: "unsupported", stranger: "stranger",
}

func outcomeInZone(reply *dns.Msg) outcome {
	switch reply.Rcode {
	case dns.RcodeSuccess:
		return service
	case dns.RcodeNameError:
		return noSuchService
	}
	return servicesUnknown
}

type counts [outcomes]atomic.Uint64

func (c *counts) add(o outcome) { c[o].Add(1) }

// Metrics returns none while the server has nowhere to listen.
func (s *Server) Metrics(ctx context.Context) []*metrics.Family {
	if len(s.config.Load().Gateways) == 0 {
		return nil
	}
	queries := metrics.NewCounter("dns_queries_total", "DNS queries that the resolver has answered, by their result.")
	failures := metrics.NewCounter("dns_failures_total", "DNS queries that the resolver has failed, refused or ignored, by their reason.")
	for o, label := range labels {
		count := float64(s.counts[o].Load())
		if outcome(o) < servicesUnknown {
			queries.Add(count, "result", label)
		} else {
			failures.Add(count, "reason", label)
		}
	}
	if dropped, err := services.DroppedQueries(ctx); err == nil {
		failures.Add(float64(dropped), "reason", "flood")
	}
	return []*metrics.Family{queries, failures}
}
