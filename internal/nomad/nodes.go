package nomad

import (
	"context"
	"errors"
	"net/http"
	"strings"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/internal/model"
)

// ErrNodesHidden says that the token may not read Nomad's nodes.
var ErrNodesHidden = errors.New("the token may not read nodes")

// IsNodeID reports whether a text can be the ID of a node, which has the form of an allocation's.
func IsNodeID(text string) bool { return model.IsAllocation(text) }

// NodeIDs returns the nodes that the servers list, whatever their status. The absence of one proves
// nothing, since a list may leave out what the token may not see.
func (c *Client) NodeIDs(ctx context.Context) (map[string]bool, error) {
	var nodes []struct{ ID string } // Whole entries would take megabytes on a large cluster.
	err := c.onNodes(ctx, "list nodes", func(options *api.QueryOptions) error {
		_, err := indexOf(c.api.Raw().Query("/v1/nodes", &nodes, options))
		return err
	})
	ids := make(map[string]bool, len(nodes))
	for _, n := range nodes {
		ids[n.ID] = true
	}
	return ids, err
}

// KnowsNode reports whether the servers have a node, whatever its status. id must pass IsNodeID.
func (c *Client) KnowsNode(ctx context.Context, id string) (known bool, err error) {
	err = c.onNodes(ctx, "read node "+id, func(options *api.QueryOptions) error {
		_, err := c.api.Raw().Query("/v1/node/"+id, &struct{}{}, options)
		known = err == nil
		// A proxy that passes only some paths has the same status, but other words.
		if statusOf(err) == http.StatusNotFound && strings.Contains(err.Error(), "node not found") {
			return c.reachesServers(ctx)
		}
		return err
	})
	return known, err
}

// onNodes is do for a request that the token need not have the right for.
func (c *Client) onNodes(ctx context.Context, action string, request func(*api.QueryOptions) error) error {
	var hidden bool
	err := c.do(ctx, action, "node:read", func() error {
		options := query(ctx)
		options.AllowStale = c.anyServer
		err := request(options)
		hidden = statusOf(err) == http.StatusForbidden
		if hidden {
			return nil
		}
		return err
	})
	if hidden {
		return ErrNodesHidden
	}
	return err
}
