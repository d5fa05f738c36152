package cluster

import (
	"fmt"
	"os"
	"testing"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/agent"
)

func TestMutualTLS(t *testing.T) {
	if !agent.Isolate(t) {
		return
	}
	s := newSite(t)
	const dir = "/run/lab/tls/"
	s.Must(os.Mkdir(dir, 0o700))
	for _, args := range [][]string{{"ca", "create"}, {"cert", "create", "-server"}, {"cert", "create", "-cli"}} {
		cmd := s.Command(append([]string{agent.Binary(), "tls"}, args...)...)
		cmd.Dir = dir
		s.Must(cmd.Run())
	}
	const ca, cert, key = dir + "nomad-agent-ca.pem", dir + "global-cli-nomad.pem", dir + "global-cli-nomad-key.pem"
	s.server(agent.Config{
		TLS: &api.TLSConfig{CACert: ca, ClientCert: cert, ClientKey: key},
		HCL: fmt.Sprintf("tls {\n http = true\n rpc = true\n verify_https_client = true\n ca_file = %q\n cert_file = %q\n key_file = %q\n}",
			ca, dir+"global-server-nomad.pem", dir+"global-server-nomad-key.pem"),
	})

	authority, identity := fmt.Sprintf(`"caFile": %q`, ca), fmt.Sprintf(`"certFile": %q, "keyFile": %q`, cert, key)
	with := func(keys string) call { return call{network: s.stock("secure", ranges4(100), keys), id: "c"} }
	s.refused(with(`"address": "", "tls": {`+authority+`}`), codeConfig, "ipam.tls.certFile")
	s.refused(with(`"address": "", "tls": {`+identity+`}`), codeConfig, "ipam.tls.caFile")
	s.refused(with(`"address": "", "tls": {"serverName": "other.example", `+authority+", "+identity+`}`), codeConfig, "serverName")
	s.refused(with(`"address": ""`), codeConfig, "ipam.address")
	equal(s, "the address from the local agent", s.add(with(`"address": "", "tls": {`+authority+", "+identity+`}`)), "192.0.2.100")

	byName := with(`"address": "https://192.0.2.254:4646", "tls": {"serverName": "server.global.nomad", ` + authority + ", " + identity + `}`)
	equal(s, "leases", len(s.leases(agent.Local(s.Host), byName.network)), 1)
	s.must("DEL", byName)
	equal(s, "leases after DEL", len(s.leases(agent.Local(s.Host), byName.network)), 0)
}
