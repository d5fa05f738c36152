package nomad

import (
	"context"
	"errors"
	"time"

	"github.com/hashicorp/nomad/api"
)

// LongestWait is how long a blocking query lasts by default if nothing changes. A restored snapshot
// does not end it sooner.
const LongestWait = 2 * time.Minute

// blocking returns the options of a query that waits for an index above after. They also
// bound the wait for servers that fall silent.
func (c *Client) blocking(ctx context.Context, after uint64) (*api.QueryOptions, context.CancelFunc) {
	options := &api.QueryOptions{AllowStale: c.anyServer}
	if after == 0 {
		return options.WithContext(ctx), func() {}
	}
	const slack = 10 * time.Second
	ctx, cancel := context.WithTimeout(ctx, c.Wait+c.Wait/16+slack) // Nomad adds up to a sixteenth
	options.WaitIndex, options.WaitTime = after, c.Wait
	return options.WithContext(ctx), cancel
}

// errEmptyAnswer is for a Nomad client that is shutting down. It reports success for whatever
// it could not pass on, with a reply in which all is zero.
var errEmptyAnswer = errors.New("the answer has not come from a server")

// indexOf returns the index to wait for after a query.
func indexOf(meta *api.QueryMeta, err error) (uint64, error) {
	switch {
	case err != nil:
		return 0, err
	case meta.LastIndex == 0 && !meta.KnownLeader:
		return 0, errEmptyAnswer
	}
	return max(meta.LastIndex, 1), nil
}

// indexOfWrite returns the new index of a variable, which must be above the old one.
func indexOfWrite(written *api.Variable, old uint64, err error) (uint64, error) {
	switch {
	case err != nil:
		return 0, err
	case written == nil || written.ModifyIndex <= old:
		return 0, errors.New("the answer does not confirm the write")
	}
	return written.ModifyIndex, nil
}

// Read implements Store.
func (c *Client) Read(ctx context.Context, path string) (Variable, error) {
	found, _, err := c.AwaitVariable(ctx, path, 0)
	return found, err
}

// AwaitVariable is Read, once the variable may have changed since the call that returned
// the index after. For 0 it does not wait.
func (c *Client) AwaitVariable(ctx context.Context, path string, after uint64) (found Variable, index uint64, err error) {
	err = c.onVariable(ctx, "read", path, func() error {
		options, cancel := c.blocking(ctx, after)
		defer cancel()
		v, meta, err := c.api.Variables().Peek(path, options)
		if v != nil {
			found = Variable{Items: v.Items, Index: v.ModifyIndex, Written: v.ModifyTime}
		}
		index, err = indexOf(meta, err)
		return err
	})
	return found, index, err
}

// onVariable is do for a request that needs the right that is named like its verb.
func (c *Client) onVariable(ctx context.Context, verb, path string, request func() error) error {
	return c.do(ctx, verb+" variable "+path, verb, request)
}

// Write implements Store. Of its repeats at most one is applied.
func (c *Client) Write(ctx context.Context, path string, v Variable) (index uint64, err error) {
	var conflict bool
	err = c.onVariable(ctx, "write", path, func() error {
		written, _, err := c.api.Variables().CheckedUpdate(
			&api.Variable{Path: path, Items: v.Items, ModifyIndex: v.Index}, (&api.WriteOptions{}).WithContext(ctx))
		_, conflict = errors.AsType[api.ErrCASConflict](err)
		if conflict {
			return nil
		}
		index, err = indexOfWrite(written, v.Index, err)
		return err
	})
	if conflict {
		return 0, ErrConflict
	}
	return index, err
}

// Put stores items whatever the variable's index is, and returns the new one.
func (c *Client) Put(ctx context.Context, path string, items map[string]string) (index uint64, err error) {
	err = c.onVariable(ctx, "write", path, func() error {
		written, _, err := c.api.Variables().Update(&api.Variable{Path: path, Items: items}, (&api.WriteOptions{}).WithContext(ctx))
		index, err = indexOfWrite(written, 0, err)
		return err
	})
	return index, err
}

// Delete removes a variable if it is still at an index.
func (c *Client) Delete(ctx context.Context, path string, index uint64) error {
	return c.onVariable(ctx, "destroy", path, func() error {
		_, err := c.api.Variables().CheckedDelete(path, index, (&api.WriteOptions{}).WithContext(ctx))
		if _, conflict := errors.AsType[api.ErrCASConflict](err); conflict {
			return nil
		}
		return err
	})
}

// List implements Store.
func (c *Client) List(ctx context.Context, prefix string) (map[string]uint64, error) {
	indexes, _, err := c.Await(ctx, prefix, 0)
	return indexes, err
}

// Await is List, once something may have changed since the call that returned the index
// after. For 0 it does not wait.
func (c *Client) Await(ctx context.Context, prefix string, after uint64) (indexes map[string]uint64, index uint64, err error) {
	indexes = map[string]uint64{}
	err = c.do(ctx, "list variables below "+prefix, "read", func() error {
		options, cancel := c.blocking(ctx, after)
		defer cancel()
		list, meta, err := c.api.Variables().PrefixList(prefix, options)
		for _, v := range list {
			indexes[v.Path] = v.ModifyIndex
		}
		index, err = indexOf(meta, err)
		return err
	})
	return indexes, index, err
}
