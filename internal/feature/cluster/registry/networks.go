package registry

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/nomad"
)

// This file is for a program that has no conflist, and knows the networks only from their variables.

// Listed is a network that the servers have variables of.
type Listed struct {
	// Name is the network's, except that a very long one ends in a digest. Dir starts its paths.
	Name, Dir string
	// Records are the paths of its nodes' records, released ones included.
	Records []string
}

// ListNetworks returns one network, or all if that is empty. It leaves out those that have no records.
func ListNetworks(ctx context.Context, store nomad.Store, network string) (networks []Listed, err error) {
	prefix := Root
	if network != "" {
		prefix = Dir(network)
	}
	indexes, err := store.List(ctx, prefix)
	for _, path := range slices.Sorted(maps.Keys(indexes)) {
		folder, _, _ := strings.Cut(strings.TrimPrefix(path, Root), "/")
		n := Listed{Name: strings.ReplaceAll(folder, "~", "."), Dir: Root + folder + "/"}
		isAnotherFeatures := strings.HasPrefix(folder, "_") // No network's name begins so.
		if isAnotherFeatures || !strings.HasPrefix(path, Registry{Dir: n.Dir}.Channel().RecordsDir()) {
			continue
		}
		if len(networks) == 0 || networks[len(networks)-1].Dir != n.Dir {
			networks = append(networks, n)
		}
		last := &networks[len(networks)-1]
		last.Records = append(last.Records, path)
	}
	return networks, err
}

// HolderAt returns the node of a record, or nil if it is released or gone. A record that cannot be
// decoded stands for a node that is named like its path.
func HolderAt(ctx context.Context, store nomad.Store, path string) (*topology.Node, error) {
	rec, index, err := nomad.Load[record](ctx, store, path)
	if _, malformed := errors.AsType[nomad.FormatError](err); malformed {
		return &topology.Node{Name: path, Release: "unknown"}, nil
	}
	if err != nil || index == 0 || rec.Released {
		return nil, err
	}
	return &rec.Node, nil
}
