package nomad

import (
	"context"
	"net/http"
	"net/url"

	"github.com/hashicorp/nomad/api"
)

// Registration is one instance of a service in Nomad's own registry.
type Registration struct {
	ID, ServiceName, Namespace string
	NodeID, JobID, AllocID     string
	// Address is whatever the job has asked for, and need not be an IP address.
	Address string
	Port    int
}

// AwaitNamespaces returns those in which the token has any capability, once they may have changed since the
// call that returned the index after. For 0 it does not wait.
func (c *Client) AwaitNamespaces(ctx context.Context, after uint64) (names []string, index uint64, err error) {
	var list []struct{ Name string }
	err = c.do(ctx, "list namespaces", "read-job", func() (err error) {
		options, cancel := c.blocking(ctx, after)
		defer cancel()
		index, err = indexOf(c.api.Raw().Query("/v1/namespaces", &list, options))
		return err
	})
	for _, namespace := range list {
		names = append(names, namespace.Name)
	}
	return names, index, err
}

// ServiceNames lists a namespace's services. The index is that of the registry's last change, in any namespace.
func (c *Client) ServiceNames(ctx context.Context, namespace string) (names []string, index uint64, err error) {
	var list []struct {
		Services []struct{ ServiceName string }
	}
	err = c.do(ctx, "list the services of namespace "+namespace, "read-job", func() (err error) {
		index, err = indexOf(c.api.Raw().Query("/v1/services", &list, c.queryIn(ctx, namespace)))
		return err
	})
	for _, ofNamespace := range list {
		for _, service := range ofNamespace.Services {
			names = append(names, service.ServiceName)
		}
	}
	return names, index, err
}

// Service returns a service's instances, and the same index as ServiceNames. One that does not exist has none.
func (c *Client) Service(ctx context.Context, namespace, name string) (instances []Registration, index uint64, err error) {
	err = c.do(ctx, "read service "+name+" of namespace "+namespace, "read-job", func() (err error) {
		index, err = indexOf(c.api.Raw().Query("/v1/service/"+url.PathEscape(name), &instances, c.queryIn(ctx, namespace)))
		return err
	})
	return instances, index, err
}

// RegistryIndex returns that index alone. The token must be able to read the namespace.
func (c *Client) RegistryIndex(ctx context.Context, namespace string) (uint64, error) {
	const noService = "_" // Nomad allows no such name.
	_, index, err := c.Service(ctx, namespace, noService)
	return index, err
}

func (c *Client) queryIn(ctx context.Context, namespace string) *api.QueryOptions {
	options := &api.QueryOptions{Namespace: namespace, AllowStale: c.anyServer}
	return options.WithContext(context.WithValue(ctx, wantsPlainAnswer{}, true))
}

// wantsPlainAnswer is the key that marks the context of a request whose answer is small. Compressing one costs
// Nomad more than the rest of the request.
type wantsPlainAnswer struct{}

// transport declines the compression that the api package asks for in every request, if the context says so.
type transport struct{ *http.Transport }

func (t transport) RoundTrip(request *http.Request) (*http.Response, error) {
	if request.Context().Value(wantsPlainAnswer{}) != nil {
		request = request.Clone(request.Context())
		request.Header.Set("Accept-Encoding", "identity")
	}
	return t.Transport.RoundTrip(request)
}
