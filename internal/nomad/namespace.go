package nomad

import (
	"context"
	"errors"
	"net/http"

	"github.com/hashicorp/nomad/api"
)

// Nomad stores a variable in any namespace, whether that exists or not. So a node with a mistyped
// namespace would find no other node there, and would hand out addresses that the others have.

var (
	// ErrNoNamespace is wrapped by the error for a namespace that the servers do not have.
	ErrNoNamespace = errors.New("does not exist")
	// ErrNamespaceHidden is wrapped by the error for a namespace that the token may not look up. That takes
	// any capability in the namespace, and rights to its variables do not count as one.
	ErrNamespaceHidden = errors.New("may not exist, and the token cannot look it up")
)

// CheckNamespace fails unless the namespace of the client's variables is known to exist. Call it before
// writing the first variable there. The default namespace always exists, and costs no request.
func (c *Client) CheckNamespace(ctx context.Context) error {
	if c.namespace == "" || c.namespace == api.DefaultNamespace {
		return nil
	}
	var status int
	err := c.do(ctx, "look up namespace "+c.namespace, "list-jobs", func() error {
		options := query(ctx)
		options.AllowStale = true
		_, _, err := c.api.Namespaces().Info(c.namespace, options)
		status = statusOf(err)
		switch status {
		case http.StatusForbidden:
			return nil
		case http.StatusNotFound:
			return c.reachesServers(ctx)
		}
		return err
	})
	switch {
	case err != nil:
		return err
	case status == http.StatusNotFound:
		return configErrorf("Nomad's namespace %.128q %w; correct %s, or create it with `nomad namespace apply`",
			c.namespace, ErrNoNamespace, c.names.Namespace)
	case status == http.StatusForbidden:
		return configErrorf(`Nomad's namespace %.128q %w; check %s, `+
			`and add capabilities = ["list-jobs"] to that namespace in the token's policy`,
			c.namespace, ErrNamespaceHidden, c.names.Namespace)
	}
	return nil
}
