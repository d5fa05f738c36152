// Package nomad is the cluster IPAM's and the agent's connection to Nomad's HTTP API.
package nomad

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"net/url"
	"os"
	"regexp"
	"strings"
	"sync/atomic"
	"time"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/model/cnierr"
)

// Config says how to reach Nomad. The process's NOMAD_ and proxy variables are
// those of whoever runs the plugin, and play no part.
type Config struct {
	Address   string `json:"address"`
	TokenFile string `json:"tokenFile"`
	// Namespace is the one that holds the variables.
	Namespace string `json:"namespace"`
	TLS       TLS    `json:"tls"`
	// Names is zero for a Config that comes from a conflist.
	Names Names `json:"-"`
	// Once leaves it to the caller to repeat a request that gets no answer.
	Once bool `json:"-"`
}

// Names are what errors call the settings.
type Names struct {
	Address, TokenFile, Namespace, TLS, CAFile, CertFile, KeyFile, ServerName string
	// Rights has a refusal name the right that the request needed.
	Rights bool
}

func (c Config) names() Names {
	return cmp.Or(c.Names, Names{
		"ipam.address", "ipam.tokenFile", "ipam.namespace", "ipam.tls", "ipam.tls.caFile", "ipam.tls.certFile", "ipam.tls.keyFile", "ipam.tls.serverName", false,
	})
}

// CheckAddress does not repeat the address, which may hold a password.
func (c Config) CheckAddress() error {
	switch u, err := url.Parse(c.Address); {
	case err != nil || (u.Scheme != "http" && u.Scheme != "https") || u.Host == "" || u.User != nil || u.RawQuery != "" || len(u.Path) > 1:
		return configErrorf(`%s: want a scheme, a host and a port and nothing else, like "http://127.0.0.1:4646"`, c.names().Address)
	case u.Scheme == "http" && c.TLS != (TLS{}):
		return configErrorf("%s: with %s set, it must start with https://", c.names().Address, c.names().TLS)
	}
	return nil
}

// TLS names the files for HTTPS.
type TLS struct {
	CAFile     string `json:"caFile"`
	CertFile   string `json:"certFile"`
	KeyFile    string `json:"keyFile"`
	ServerName string `json:"serverName"`
}

// ErrUnreachable is wrapped by the error of a request that got no answer in time.
var ErrUnreachable = cnierr.Retry.Errorf("no answer from Nomad's servers")

// ConfigError is a fault in a Config, or in a file that it names.
type ConfigError struct{ error }

func (e ConfigError) Unwrap() error { return e.error }

func configErrorf(format string, args ...any) error {
	return ConfigError{cnierr.Config.Errorf(format, args...)}
}

// Client repeats each request until it is answered or its context ends. It is safe for
// concurrent use.
type Client struct {
	api            *api.Client
	http           *http.Client
	names          Names
	address, token string
	once           bool
	answered       atomic.Bool
}

// Answered reports whether the servers have answered a request.
func (c *Client) Answered() bool { return c.answered.Load() }

var validToken = regexp.MustCompile(`^[\x21-\x7e]+$`)

// New reads the token and the TLS files. It sends nothing.
func New(config Config) (*Client, error) {
	names := config.names()
	c := &Client{address: config.Address, names: names, once: config.Once}
	for _, file := range []struct{ key, path string }{
		{names.TokenFile, config.TokenFile}, {names.CAFile, config.TLS.CAFile}, {names.CertFile, config.TLS.CertFile}, {names.KeyFile, config.TLS.KeyFile},
	} {
		// Reading a pipe or a device may never end.
		if info, err := os.Stat(file.path); err == nil && !info.Mode().IsRegular() {
			return nil, configErrorf("%s: %s is not a regular file; name one that is", file.key, file.path)
		}
	}
	if config.TokenFile != "" {
		data, err := os.ReadFile(config.TokenFile)
		if err != nil {
			// The path is left out, in case someone has put the token itself there.
			return nil, configErrorf("%s: %w; name a file that holds the token's secret ID", names.TokenFile, errors.Unwrap(err))
		}
		if c.token = strings.TrimSpace(string(data)); !validToken.MatchString(c.token) {
			return nil, configErrorf("%s: %s must hold the token's secret ID and nothing else", names.TokenFile, config.TokenFile)
		}
	}
	c.http = &http.Client{
		Transport: &http.Transport{TLSClientConfig: &tls.Config{MinVersion: tls.VersionTLS12}, MaxIdleConnsPerHost: 6},
		// A redirect would carry the token along.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	err := api.ConfigureTLS(c.http, &api.TLSConfig{
		CACert: config.TLS.CAFile, ClientCert: config.TLS.CertFile, ClientKey: config.TLS.KeyFile, TLSServerName: config.TLS.ServerName,
	})
	if err != nil {
		return nil, configErrorf("%s: %w; %s, %s and %s must name PEM files", names.TLS, err, names.CAFile, names.CertFile, names.KeyFile)
	}
	c.api, err = api.NewClient(&api.Config{Address: config.Address, Namespace: config.Namespace, SecretID: c.token, HttpClient: c.http})
	return c, cnierr.Config.Wrap(err)
}

// Close lets go of the connections, which a process that goes on must do.
func (c *Client) Close() { c.http.CloseIdleConnections() }

// do runs a request, which must be safe to repeat. action completes "cannot ...", and right
// is what the token needs for it.
func (c *Client) do(ctx context.Context, action, right string, request func() error) error {
	var last error
	for wait := 50 * time.Millisecond; ; wait = min(2*wait, 500*time.Millisecond) {
		err := request()
		if err == nil {
			c.answered.Store(true)
			return nil
		}
		if fix := c.names.remedy(err, right); fix != "" {
			return configErrorf("cannot %s at %s: %s; %s", action, c.address, c.quote(err), fix)
		}
		if last == nil || ctx.Err() == nil {
			last = err // which says more than that time ran out
		}
		if c.once || !pace.Sleep(ctx, wait/2+rand.N(wait/2)) { //nolint:gosec // this only spreads load
			return fmt.Errorf("%w through %s, to %s: %s", ErrUnreachable, c.address, action, c.quote(last))
		}
	}
}

// remedy returns what to do about an error, or "" if trying again may cure it.
func (n Names) remedy(err error, right string) string {
	_, unverified := errors.AsType[*tls.CertificateVerificationError](err)
	op, isOp := errors.AsType[*net.OpError](err)
	switch status := statusOf(err); {
	case status == http.StatusForbidden || status == http.StatusUnauthorized:
		if n.Rights {
			return fmt.Sprintf("%s must hold a valid token with the right %q there", n.TokenFile, right)
		}
		return n.TokenFile + " must hold a valid token with the plugin's policy"
	case status != 0 && status < http.StatusInternalServerError && status != http.StatusTooManyRequests && status != http.StatusRequestTimeout:
		return "check " + n.Address + " and " + n.Namespace
	case unverified:
		return "check " + n.CAFile + " and " + n.ServerName
	case isOp && op.Op == "remote error": // a TLS alert
		return "check " + n.CertFile + " and " + n.KeyFile
	case errors.Is(err, http.ErrSchemeMismatch):
		return "start " + n.Address + " with http://, or enable TLS on the agent"
	}
	return ""
}

func statusOf(err error) int {
	response, _ := errors.AsType[api.UnexpectedResponseError](err)
	return response.StatusCode()
}

// quote returns an error's text, which may hold whatever a proxy chose to echo.
func (c *Client) quote(err error) string {
	text := err.Error()
	if c.token != "" {
		text = strings.ReplaceAll(text, c.token, "[token]")
	}
	return fmt.Sprintf("%.300s", text)
}

func query(ctx context.Context) *api.QueryOptions { return (&api.QueryOptions{}).WithContext(ctx) }
