package cluster

import (
	"fmt"
	"testing"

	"nomad-bridge-cni/test/agent"
)

func TestMutualTLS(t *testing.T) {
	if !agent.Isolate(t) {
		return
	}
	s := newSite(t)
	agent.MakeCertificates(s.Host)
	s.server(agent.Config{}.WithTLS("server"))

	authority, identity := fmt.Sprintf(`"caFile": %q`, agent.CAFile), fmt.Sprintf(`"certFile": %q, "keyFile": %q`, agent.CertFile, agent.KeyFile)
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
