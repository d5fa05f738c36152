package nomad

import (
	"cmp"
	"errors"
	"net/url"
	"os"
	"regexp"
	"strings"

	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
)

// Config says how to reach Nomad. The process's NOMAD_ and proxy variables are
// those of whoever runs the plugin, and play no part.
type Config struct {
	Address   string `json:"address"`
	TokenFile string `json:"tokenFile"`
	// Token serves if there is no TokenFile. It is never read from a file of settings, or written to one.
	Token string `json:"-"`
	// Namespace is the one that holds the variables.
	Namespace string `json:"namespace"`
	TLS       TLS    `json:"tls"`
	// Names is zero for a Config that comes from a conflist.
	Names Names `json:"-"`
	// Once leaves it to the caller to repeat a request that gets no answer.
	Once bool `json:"-"`
}

// ConfigOf describes the client that a feature's key asks for. It repeats no request, since its callers retry
// with their own pauses.
func ConfigOf(featureKey string, api config.NomadAPI) Config {
	key := featureKey + ".nomad."
	return Config{
		Address: api.Address, TokenFile: api.TokenFile, Namespace: api.Namespace, Once: true,
		TLS: TLS{CAFile: api.CAFile, CertFile: api.CertFile, KeyFile: api.KeyFile, ServerName: api.ServerName},
		Names: Names{
			Address: key + "address", TokenFile: key + "tokenFile", Namespace: key + "namespace", TLS: key + "tls", Rights: true,
			CAFile: key + "tls.caFile", CertFile: key + "tls.certFile", KeyFile: key + "tls.keyFile", ServerName: key + "tls.serverName",
		},
	}
}

// Names are what errors call the settings.
type Names struct {
	Address, TokenFile, Namespace, TLS, CAFile, CertFile, KeyFile, ServerName string
	// Rights makes the error for a refusal name the right that the request needed.
	Rights bool
}

func (c Config) names() Names {
	return cmp.Or(c.Names, Names{
		Address: "ipam.address", TokenFile: "ipam.tokenFile", Namespace: "ipam.namespace", TLS: "ipam.tls",
		CAFile: "ipam.tls.caFile", CertFile: "ipam.tls.certFile", KeyFile: "ipam.tls.keyFile", ServerName: "ipam.tls.serverName",
	})
}

// CheckAddress fails if Address is no plain URL, or does not fit TLS. The error does not repeat the
// address, which may hold a password.
func (c Config) CheckAddress() error {
	u, err := url.Parse(c.Address)
	switch {
	case err != nil || !isPlainURL(u):
		return configErrorf(`%s: want a scheme, a host and a port and nothing else, like "http://127.0.0.1:4646"`, c.names().Address)
	case u.Scheme == "http" && c.TLS != (TLS{}):
		return configErrorf("%s: with %s set, it must start with https://", c.names().Address, c.names().TLS)
	}
	return nil
}

func isPlainURL(u *url.URL) bool {
	isHTTP := u.Scheme == "http" || u.Scheme == "https"
	hasMore := u.User != nil || u.RawQuery != "" || len(u.Path) > 1
	return isHTTP && u.Host != "" && !hasMore
}

// TLS names the files for HTTPS.
type TLS struct {
	CAFile     string `json:"caFile"`
	CertFile   string `json:"certFile"`
	KeyFile    string `json:"keyFile"`
	ServerName string `json:"serverName"`
}

// ConfigError is a fault in a Config, or in a file that it names.
type ConfigError struct{ error }

func (e ConfigError) Unwrap() error { return e.error }

func configErrorf(format string, args ...any) error {
	return ConfigError{cnierr.Config.Errorf(format, args...)}
}

// checkFiles fails if one of the named files is a pipe or a device, whose reading may never end.
func (c Config) checkFiles() error {
	names := c.names()
	files := []struct{ key, path string }{
		{names.TokenFile, c.TokenFile},
		{names.CAFile, c.TLS.CAFile},
		{names.CertFile, c.TLS.CertFile},
		{names.KeyFile, c.TLS.KeyFile},
	}
	for _, file := range files {
		info, err := os.Stat(file.path)
		if err == nil && !info.Mode().IsRegular() {
			return configErrorf("%s: %s is not a regular file; name one that is", file.key, file.path)
		}
	}
	return nil
}

var validToken = regexp.MustCompile(`^[\x21-\x7e]+$`)

// readToken returns "" if there is no token.
func (c Config) readToken() (string, error) {
	if c.TokenFile == "" {
		return c.Token, nil
	}
	data, err := os.ReadFile(c.TokenFile)
	if err != nil {
		// The path is left out, in case someone has put the token itself there.
		return "", configErrorf("%s: %w; name a file that holds the token's secret ID", c.names().TokenFile, errors.Unwrap(err))
	}
	token := strings.TrimSpace(string(data))
	if !validToken.MatchString(token) {
		return "", configErrorf("%s: %s must hold the token's secret ID and nothing else", c.names().TokenFile, c.TokenFile)
	}
	return token, nil
}
