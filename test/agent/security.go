package agent

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/lab"
)

// ACLOn is the HCL that makes an agent ask for tokens.
const ACLOn = "acl { enabled = true }\n"

// DocumentedPolicy returns the first ACL policy that a page of docs/ gives.
func DocumentedPolicy(h *lab.Host, page string) string {
	h.T.Helper()
	return DocumentedPolicies(h, page)[0]
}

// DocumentedPolicies returns all of them.
func DocumentedPolicies(h *lab.Host, page string) (policies []string) {
	h.T.Helper()
	text, err := os.ReadFile(filepath.Join(lab.Root(), "docs", page))
	h.Must(err)
	for _, match := range regexp.MustCompile("(?s)```hcl\n(namespace .*?)```").FindAllSubmatch(text, -1) {
		policies = append(policies, string(match[1]))
	}
	if policies == nil {
		h.T.Fatalf("docs/%s has no policy", page)
	}
	return policies
}

// TokenWith returns the secret of a new token that has one policy alone.
func (a *Agent) TokenWith(name, policy string) string {
	a.h.T.Helper()
	a.SetPolicy(name, policy)
	token, _, err := a.API.ACLTokens().Create(&api.ACLToken{Type: "client", Policies: []string{name}}, nil)
	a.h.Must(err)
	return token.SecretID
}

// SetPolicy writes an ACL policy, and so changes the rights of the tokens that have it.
func (a *Agent) SetPolicy(name, policy string) {
	a.h.T.Helper()
	_, err := a.API.ACLPolicies().Upsert(&api.ACLPolicy{Name: name, Rules: policy}, nil)
	a.h.Must(err)
}

const tlsDir = "/run/lab/tls/"

// The files of MakeCertificates with which a program calls the API.
const (
	CAFile   = tlsDir + "nomad-agent-ca.pem"
	CertFile = tlsDir + "global-cli-nomad.pem"
	KeyFile  = tlsDir + "global-cli-nomad-key.pem"
)

// MakeCertificates makes an authority, and what WithTLS needs.
func MakeCertificates(h *lab.Host) {
	h.T.Helper()
	h.Must(os.Mkdir(tlsDir, 0o700))
	for _, args := range [][]string{{"ca", "create"}, {"cert", "create", "-server"}, {"cert", "create", "-client"}, {"cert", "create", "-cli"}} {
		cmd := h.Command(append([]string{Binary(), "tls"}, args...)...)
		cmd.Dir, cmd.Env = tlsDir, []string{"CHECKPOINT_DISABLE=1"}
		h.Must(cmd.Run())
	}
}

// WithTLS returns the configuration with mutual TLS on, for the role "server" or "client".
func (c Config) WithTLS(role string) Config {
	own := tlsDir + "global-" + role + "-nomad"
	c.TLS = &api.TLSConfig{CACert: CAFile, ClientCert: CertFile, ClientKey: KeyFile}
	c.HCL += fmt.Sprintf("\ntls {\n http = true\n rpc = true\n verify_https_client = true\n ca_file = %q\n cert_file = %q\n key_file = %q\n}\n", CAFile, own+".pem", own+"-key.pem")
	return c
}
