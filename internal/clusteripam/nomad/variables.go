package nomad

import (
	"context"
	"errors"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/internal/clusteripam/pool"
)

// Read implements pool.Cluster.
func (c *Client) Read(ctx context.Context, path string) (found pool.Variable, err error) {
	err = c.do(ctx, "read variable "+path, func() error {
		v, _, err := c.api.Variables().Peek(path, query(ctx))
		if v != nil {
			found = pool.Variable{Items: v.Items, Index: v.ModifyIndex}
		}
		return err
	})
	return found, err
}

// Write implements pool.Cluster. Of its repeats at most one is applied.
func (c *Client) Write(ctx context.Context, path string, v pool.Variable) (index uint64, err error) {
	var conflict bool
	err = c.do(ctx, "write variable "+path, func() error {
		written, _, err := c.api.Variables().CheckedUpdate(
			&api.Variable{Path: path, Items: v.Items, ModifyIndex: v.Index}, (&api.WriteOptions{}).WithContext(ctx))
		if _, conflict = errors.AsType[api.ErrCASConflict](err); conflict {
			return nil
		}
		if err != nil {
			return err
		}
		if written == nil || written.ModifyIndex <= v.Index {
			return errors.New("the answer does not confirm the write")
		}
		index = written.ModifyIndex
		return nil
	})
	if conflict {
		return 0, pool.ErrConflict
	}
	return index, err
}

// List implements pool.Cluster.
func (c *Client) List(ctx context.Context, prefix string) (map[string]uint64, error) {
	indexes := map[string]uint64{}
	err := c.do(ctx, "list variables below "+prefix, func() error {
		list, _, err := c.api.Variables().PrefixList(prefix, query(ctx))
		for _, v := range list {
			indexes[v.Path] = v.ModifyIndex
		}
		return err
	})
	return indexes, err
}
