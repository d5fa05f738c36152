package registry

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"strings"
	"time"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/nomad"
)

// Agents send no heartbeats, which would wake every node all the time. Whoever needs to know
// whether one runs calls it.

const (
	callMarker = "call"
	// callKey is the item that lists the first subnets of the nodes that are to answer.
	callKey = "nodes"
	// everyone stands in for a list that would be too long.
	everyone = "*"
	// callTime is how long an agent gets to answer.
	callTime = 4 * time.Second
	// witnessTime is how long a new node waits for its witnesses. It is more than an agent pauses between
	// two attempts to reach the servers.
	witnessTime = 3 * time.Second
)

func (r Registry) answersDir() string { return r.dir() + "answers/" }

func (r Registry) answerPath(subnet netip.Prefix) string {
	return r.answersDir() + nomad.Addr(subnet.Addr())
}

// Call returns those of the nodes whose agents do not answer. It repeats itself, since
// another call may take its place.
func (r Registry) Call(ctx context.Context, nodes []topology.Node) (silent []topology.Node, err error) {
	const look, repeat = 100 * time.Millisecond, time.Second
	silent = slices.Clone(nodes)
	var first uint64 // The index of the first call. An answer counts if its own is higher.
	var calledAt time.Time
	start := time.Now()
	for len(silent) > 0 && time.Since(start) < callTime {
		if time.Since(calledAt) >= repeat {
			index, err := r.callOnce(ctx, silent)
			if err != nil {
				return nil, err
			}
			first = cmp.Or(first, index)
			calledAt = time.Now()
		}
		if !pace.Sleep(ctx, look) {
			return nil, context.Cause(ctx)
		}
		answers, err := r.Store.List(ctx, r.answersDir())
		if err != nil {
			return nil, err
		}
		silent = slices.DeleteFunc(silent, func(n topology.Node) bool { return answers[r.answerPath(n.Subnets[0])] > first })
	}
	return silent, nil
}

// callAny returns once one of the nodes has answered, or after witnessTime. It is cheap enough for a
// thousand callers at once, who take each other's place, and then just wait.
func (r Registry) callAny(ctx context.Context, nodes []topology.Node) error {
	call, err := r.callOnce(ctx, nodes)
	if err != nil {
		return err
	}
	deadline := time.Now().Add(witnessTime)
	for pause := 20 * time.Millisecond; time.Now().Before(deadline); pause += pause / 2 {
		if !pace.Sleep(ctx, min(pause, time.Until(deadline))) {
			return context.Cause(ctx)
		}
		for _, n := range nodes {
			answer, err := r.anyServer().Read(ctx, r.answerPath(n.Subnets[0]))
			if err != nil || answer.Index > call {
				return err
			}
		}
	}
	return nil
}

// callOnce returns the index of the call.
func (r Registry) callOnce(ctx context.Context, nodes []topology.Node) (uint64, error) {
	channel := r.Channel()
	return channel.Touch(ctx, channel.MarkerPath(callMarker), map[string]string{callKey: namesOf(nodes)})
}

func namesOf(nodes []topology.Node) string {
	const most = 1000 // as many as fit in a variable
	if len(nodes) > most {
		return everyone
	}
	names := make([]string, len(nodes))
	for i, n := range nodes {
		names[i] = n.Subnets[0].String()
	}
	return strings.Join(names, " ")
}

// Called reports whether the markers show a call for the node with this first subnet that it has not answered.
func (d *Directory) Called(ctx context.Context, subnet netip.Prefix) (bool, error) {
	index := d.Marker(callMarker)
	if index == d.answeredCall {
		return false, nil
	}
	call, err := d.Channel().ReadAtLeast(ctx, d.Channel().MarkerPath(callMarker), index)
	if err != nil {
		return false, err
	}

	names := call.Items[callKey]
	called := names == everyone || slices.Contains(strings.Fields(names), subnet.String())
	if !called {
		d.answeredCall = index
	}
	return called, nil
}

// Answer tells the callers that the agent of the node with this first subnet runs.
func (d *Directory) Answer(ctx context.Context, subnet netip.Prefix) error {
	_, err := d.Channel().Touch(ctx, d.answerPath(subnet), map[string]string{})
	if err == nil {
		d.answeredCall = d.Marker(callMarker)
	}
	return err
}
