package nomad

import (
	"context"
	"fmt"
	"net/url"
	"sync/atomic"

	"github.com/hashicorp/nomad/api"
)

// ForOperator returns a client that is set up as the `nomad` command is, with its proxies and its kinds of
// address. It repeats no request until one has been answered, so that a wrong address fails at once, and
// a busy server or an election fails nothing. It sends nothing.
func ForOperator(config *api.Config, names Names) (*Client, error) {
	address, err := url.Parse(config.Address)
	if err != nil || (address.Host == "" && address.Scheme != "unix") {
		return nil, configErrorf(`%s: want a URL, like "http://127.0.0.1:4646"`, names.Address)
	}
	c := &Client{
		Wait: LongestWait, address: address.Redacted(), token: config.SecretID, namespace: config.Namespace,
		names: names, onceAtFirst: true, answered: new(atomic.Bool),
	}
	c.api, err = api.NewClient(config)
	if err != nil {
		return nil, configErrorf("%s: %w; %s, %s and %s must name PEM files", names.TLS, err, names.CAFile, names.CertFile, names.KeyFile)
	}
	return c, nil
}

// Machine is a client of Nomad.
type Machine struct{ ID, Name string }

// MachinesWithPlugin returns the clients that have a CNI plugin in their cni_path, and are not down.
func (c *Client) MachinesWithPlugin(ctx context.Context, plugin string) (machines []Machine, err error) {
	err = c.do(ctx, "list nodes", "node:read", func() error {
		options := query(ctx)
		options.Filter = fmt.Sprintf(`Status != "down" and %q in Attributes`, "plugins.cni.version."+plugin)
		_, err := indexOf(c.api.Raw().Query("/v1/nodes", &machines, options))
		return err
	})
	return machines, err
}
