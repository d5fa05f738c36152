package services

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/plan"
	"nomad-bridge-cni/pkg/result"
)

// ResolverSocket is where the agent tells of its resolver. For each connection it brings the resolver in line with
// the ledger, and then sends a ResolverStatus as JSON.
const ResolverSocket = "/run/" + duty.AgentName + ".dns.sock"

// ResolverStatus says where the resolver listens.
type ResolverStatus struct {
	Listening []netip.Addr `json:"listening"`
	// Faults has, for each other gateway, why it does not.
	Faults map[netip.Addr]string `json:"faults,omitempty"`
}

const startAgent = "systemctl enable --now " + duty.AgentName

var (
	errNoAgent     = errors.New(duty.AgentName + " does not run")
	errAgentSilent = errors.New(duty.AgentName + " does not answer")
)

var _ reconcile.Admitter = Feature{}

// Admit implements reconcile.Admitter. A container whose nameserver does not answer could reach nothing by name,
// so its ADD fails, and Nomad places the job elsewhere.
func (Feature) Admit(ctx context.Context, _ *reconcile.Host, rec *model.Attachment) (done func(), err error) {
	if gateway := nameserverOf(rec); gateway.IsValid() {
		err = awaitResolver(ctx, gateway)
	}
	if err != nil {
		return nil, cnierr.Retry.Errorf("network %s has the key %q, so its containers need the agent's resolver: %w", rec.Network.Name, Key, err)
	}
	return func() {}, nil
}

// nameserverOf returns the gateway that a container's result names as a nameserver, if any.
func nameserverOf(rec *model.Attachment) netip.Addr {
	if rec.Network.Nameserver == nil {
		return netip.Addr{}
	}
	res, err := result.Decode(rec.Result)
	if err != nil {
		return netip.Addr{}
	}
	for _, g := range rec.Network.Gateways() {
		if slices.Contains(res.DNS.Nameservers, g.Addr.String()) {
			return g.Addr
		}
	}
	return netip.Addr{}
}

// awaitResolver waits until the resolver listens on a gateway, for at most plan.AgentWait.
func awaitResolver(ctx context.Context, gateway netip.Addr) error {
	const pause = 100 * time.Millisecond
	ctx, cancel := context.WithTimeout(ctx, plan.AgentWait)
	defer cancel()
	var cause error
	for {
		status, err := askResolver(ctx)
		switch {
		case slices.Contains(status.Listening, gateway):
			return nil
		case errors.Is(err, errNoAgent):
			cause = fmt.Errorf("%w; run `%s`", err, startAgent)
		case err == nil:
			cause = fmt.Errorf("it does not listen on %s: %s; `nomad-bridge-cni doctor` says more", gateway, status.Faults[gateway])
		case cause == nil: // An attempt that the deadline has cut short tells less than the one before it.
			cause = err
		}
		if !pace.Sleep(ctx, pause) {
			return cause
		}
	}
}

// askResolver waits for the agent's answer until ctx ends.
func askResolver(ctx context.Context) (status ResolverStatus, err error) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: ResolverSocket})
	if err != nil {
		return status, errNoAgent
	}
	defer conn.Close()
	stop := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })
	defer stop()
	if json.NewDecoder(conn).Decode(&status) != nil {
		return ResolverStatus{}, errAgentSilent
	}
	return status, nil
}
