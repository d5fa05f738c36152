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
			index, err := r.touch(ctx, r.markersDir()+callMarker, map[string]string{callKey: namesOf(silent)})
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

// Answer tells a caller that the agent of the node with this first subnet runs, if the markers
// show a new call for it.
func (d *Directory) Answer(ctx context.Context, markers Markers, subnet netip.Prefix) error {
	if markers[callMarker] == d.followed[callMarker] {
		return nil
	}
	call, err := d.Store.Read(ctx, d.markersDir()+callMarker)
	called := call.Items[callKey]
	if called == everyone || slices.Contains(strings.Fields(called), subnet.String()) {
		_, err = d.touch(ctx, d.answerPath(subnet), map[string]string{})
	}
	if err == nil {
		d.followed[callMarker] = markers[callMarker]
	}
	return err
}
