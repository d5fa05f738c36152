package nomad

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/model/cnierr"
)

// ErrUnreachable is wrapped by the error of a request that got no answer in time.
var ErrUnreachable = cnierr.Retry.Errorf("no answer from Nomad's servers")

// Client repeats each request until it is answered or its context ends. It is safe for
// concurrent use.
type Client struct {
	// Wait is how long a blocking query lasts. It must not be changed during one.
	Wait time.Duration

	api            *api.Client
	http           *http.Client
	names          Names
	address, token string
	namespace      string
	once           bool
	// onceAtFirst is once, until the servers have answered.
	onceAtFirst bool
	// anyServer means that a follower may answer the reads.
	anyServer bool
	answered  *atomic.Bool
}

// Answered reports whether the servers have answered a request.
func (c *Client) Answered() bool { return c.answered.Load() }

// New reads the token and the TLS files. It sends nothing.
func New(config Config) (*Client, error) {
	names := config.names()
	if err := config.checkFiles(); err != nil {
		return nil, err
	}
	token, err := config.readToken()
	if err != nil {
		return nil, err
	}
	c := &Client{Wait: LongestWait, address: config.Address, token: token, namespace: config.Namespace, names: names, once: config.Once}
	c.answered = new(atomic.Bool)
	connections := &http.Transport{TLSClientConfig: &tls.Config{MinVersion: tls.VersionTLS12}, MaxIdleConnsPerHost: 6}
	c.http = &http.Client{
		Transport: connections,
		// A redirect would carry the token along.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	err = api.ConfigureTLS(c.http, &api.TLSConfig{
		CACert: config.TLS.CAFile, ClientCert: config.TLS.CertFile, ClientKey: config.TLS.KeyFile, TLSServerName: config.TLS.ServerName,
	})
	if err != nil {
		return nil, configErrorf("%s: %w; %s, %s and %s must name PEM files", names.TLS, err, names.CAFile, names.CertFile, names.KeyFile)
	}
	c.http.Transport = transport{connections} // ConfigureTLS takes no other type.
	c.api, err = api.NewClient(&api.Config{Address: config.Address, Namespace: config.Namespace, SecretID: c.token, HttpClient: c.http})
	return c, cnierr.Config.Wrap(err)
}

// AnyServer returns a client with the same connections, whose reads any server may answer.
// That spares the leader, and works without one. The answer may be outdated.
func (c *Client) AnyServer() *Client {
	other := *c
	other.anyServer = true
	return &other
}

// Close lets go of the connections, which a process that goes on must do.
func (c *Client) Close() { c.api.Close() }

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
			fault := configErrorf("cannot %s at %s: %s; %s", action, c.address, c.quote(err), fix)
			if isRefusal(err) {
				return refusalError{fault}
			}
			return fault
		}
		if last == nil || ctx.Err() == nil {
			last = err // which says more than that time ran out
		}
		if c.once || (c.onceAtFirst && !c.Answered()) {
			break
		}
		slept := pace.Sleep(ctx, wait/2+rand.N(wait/2)) //nolint:gosec // this only spreads load
		if !slept {
			break
		}
	}
	return fmt.Errorf("%w through %s, to %s: %s", ErrUnreachable, c.address, action, c.quote(last))
}

// remedy returns what to do about an error, or "" if trying again may cure it.
func (n Names) remedy(err error, right string) string {
	_, unverified := errors.AsType[*tls.CertificateVerificationError](err)
	op, isOp := errors.AsType[*net.OpError](err)
	status := statusOf(err)
	transient := status >= http.StatusInternalServerError || status == http.StatusTooManyRequests || status == http.StatusRequestTimeout
	switch {
	case isRefusal(err):
		if n.Rights {
			return fmt.Sprintf("%s must hold a valid token with the right %q there", n.TokenFile, right)
		}
		return n.TokenFile + " must hold a valid token with the plugin's policy"
	case status != 0 && !transient:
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

// refusalError is the fault of a request for which the token lacks the right.
type refusalError struct{ error }

func (e refusalError) Unwrap() error { return e.error }

// Refused reports whether a request has failed because the token is not valid, or lacks a right.
func Refused(err error) bool {
	_, refused := errors.AsType[refusalError](err)
	return refused
}

func isRefusal(err error) bool {
	status := statusOf(err)
	// A stream of events is refused with the status of an outage, so only the words tell.
	ofStream := status == http.StatusInternalServerError && strings.HasSuffix(err.Error(), "(Permission denied)")
	return status == http.StatusForbidden || status == http.StatusUnauthorized || ofStream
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
