// Package nomad is the pool's connection to Nomad's HTTP API.
package nomad

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"regexp"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/internal/cnierr"
)

// Config says how to reach Nomad. The process's NOMAD_ and proxy variables are
// those of whoever runs the plugin, and play no part.
type Config struct {
	Address   string `json:"address"`
	TokenFile string `json:"tokenFile"`
	// Namespace is the one that holds the variables.
	Namespace string `json:"namespace"`
	TLS       TLS    `json:"tls"`
}

// TLS names the files for HTTPS.
type TLS struct {
	CAFile     string `json:"caFile"`
	CertFile   string `json:"certFile"`
	KeyFile    string `json:"keyFile"`
	ServerName string `json:"serverName"`
}

// ErrUnreachable is wrapped by the error of a request that ran out of time.
var ErrUnreachable = cnierr.Retry.Errorf("no answer from Nomad's servers")

// Client repeats each request until it is answered or its context ends.
type Client struct {
	api            *api.Client
	address, token string
	// Answered is set once the servers have answered a request.
	Answered bool
}

var validToken = regexp.MustCompile(`^[\x21-\x7e]+$`)

// New reads the token and the TLS files. It sends nothing.
func New(config Config) (*Client, error) {
	c := &Client{address: config.Address}
	for _, file := range []struct{ key, path string }{
		{"tokenFile", config.TokenFile}, {"tls.caFile", config.TLS.CAFile}, {"tls.certFile", config.TLS.CertFile}, {"tls.keyFile", config.TLS.KeyFile},
	} {
		// Reading a pipe or a device may never end.
		if info, err := os.Stat(file.path); err == nil && !info.Mode().IsRegular() {
			return nil, cnierr.Config.Errorf("ipam.%s: %s is not a regular file; name one that is", file.key, file.path)
		}
	}
	if config.TokenFile != "" {
		data, err := os.ReadFile(config.TokenFile)
		if err != nil {
			// The path is left out, in case someone has put the token itself there.
			return nil, cnierr.Config.Errorf("ipam.tokenFile: %w; name a file that holds the token's secret ID", errors.Unwrap(err))
		}
		if c.token = strings.TrimSpace(string(data)); !validToken.MatchString(c.token) {
			return nil, cnierr.Config.Errorf("ipam.tokenFile: %s must hold the token's secret ID and nothing else", config.TokenFile)
		}
	}
	client := &http.Client{
		Transport: &http.Transport{TLSClientConfig: &tls.Config{MinVersion: tls.VersionTLS12}},
		// A redirect would carry the token along.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	err := api.ConfigureTLS(client, &api.TLSConfig{
		CACert: config.TLS.CAFile, ClientCert: config.TLS.CertFile, ClientKey: config.TLS.KeyFile, TLSServerName: config.TLS.ServerName,
	})
	if err != nil {
		return nil, cnierr.Config.Errorf("ipam.tls: %w; caFile, certFile and keyFile must name PEM files", err)
	}
	c.api, err = api.NewClient(&api.Config{Address: config.Address, Namespace: config.Namespace, SecretID: c.token, HttpClient: client})
	return c, cnierr.Config.Wrap(err)
}

// do runs a request, which must be safe to repeat. action completes "cannot ...".
func (c *Client) do(ctx context.Context, action string, request func() error) error {
	var last error
	for wait := 50 * time.Millisecond; ; wait = min(2*wait, 500*time.Millisecond) {
		err := request()
		if err == nil {
			c.Answered = true
			return nil
		}
		if fix := remedy(err); fix != "" {
			return cnierr.Config.Errorf("cannot %s at %s: %s; %s", action, c.address, c.quote(err), fix)
		}
		if last == nil || ctx.Err() == nil {
			last = err // which says more than that time ran out
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("%w through %s, to %s: %s", ErrUnreachable, c.address, action, c.quote(last))
		case <-time.After(wait/2 + rand.N(wait/2)): //nolint:gosec // this only spreads load
		}
	}
}

// remedy returns what to do about an error, or "" if trying again may cure it.
func remedy(err error) string {
	_, unverified := errors.AsType[*tls.CertificateVerificationError](err)
	op, isOp := errors.AsType[*net.OpError](err)
	switch status := statusOf(err); {
	case status == http.StatusForbidden || status == http.StatusUnauthorized:
		return "ipam.tokenFile must hold a valid token with the plugin's policy"
	case status != 0 && status < http.StatusInternalServerError && status != http.StatusTooManyRequests && status != http.StatusRequestTimeout:
		return "check ipam.address and ipam.namespace"
	case unverified:
		return "check ipam.tls.caFile and ipam.tls.serverName"
	case isOp && op.Op == "remote error": // a TLS alert
		return "check ipam.tls.certFile and ipam.tls.keyFile"
	case errors.Is(err, http.ErrSchemeMismatch):
		return "start ipam.address with http://, or enable TLS on the agent"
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
