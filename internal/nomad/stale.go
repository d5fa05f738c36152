package nomad

import "context"

// ReadStale is Read from whichever server gets the request. It does not need the leader, and its
// answer may be out of date.
func (c *Client) ReadStale(ctx context.Context, path string) (found Variable, err error) {
	err = c.onVariable(ctx, "read", path, func() error {
		options := query(ctx)
		options.AllowStale = true
		v, meta, err := c.api.Variables().Peek(path, options)
		if v != nil {
			found = Variable{Items: v.Items, Index: v.ModifyIndex, Written: v.ModifyTime}
		}
		_, err = indexOf(meta, err)
		return err
	})
	return found, err
}
